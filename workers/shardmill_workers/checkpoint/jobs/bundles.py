"""Brings along the files that lie beside a checkpoint."""

from collections.abc import Callable

from shardmill_workers.checkpoint.containers.folder import (
    RECORD_FILE,
    TRAINER_STATE,
    Folder,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs.opening import require_whole_run
from shardmill_workers.pipeline.areas import matches
from shardmill_workers.storage import locations

_POINTERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")
_SIGNS_OF_A_RUN = (*_POINTERS, TRAINER_STATE, "zero_to_fp32.py", "random_states_*.pkl", "data.pt")
_LEFT_BEHIND = (*_POINTERS, RECORD_FILE, ".*")


def _copy(
    files: OutputFiles, folder: Folder, is_wanted: Callable[[str], bool], reader: Reader
) -> None:
    refuse_broken_links(link for link in folder.listing.broken if is_wanted(locations.name(link)))
    written = {output.name for output in files.outputs}
    for name, file in folder.files.items():
        if is_wanted(name) and name not in written:
            files.add_side_file(name, reader.whole_file(file))


async def complete_bundle(files: OutputFiles, source: Source, reader: Reader) -> None:
    await require_whole_run(source.home)
    if files.bundle == "model" and (model := source.model_files):
        for name, content in model.contents(reader).items():
            if all(output.name != name for output in files.side_files):
                files.add_side_file(name, content)
        if all(
            output.name != "config.json" for output in files.side_files
        ) and not files.result.get("adapter"):
            files.warnings.append(
                f"--bundle found no config.json in {model.origin}; from_pretrained needs one"
            )
        return
    home = await Folder.read(source.home)
    if any(matches(name, _SIGNS_OF_A_RUN) for name in home.files):
        _copy(files, home, lambda n: n not in source.own and not matches(n, _LEFT_BEHIND), reader)
