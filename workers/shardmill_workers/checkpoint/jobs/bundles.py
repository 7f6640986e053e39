"""Brings along what lies beside a checkpoint: all but what is known to be unwanted."""

import re
from collections.abc import Callable, Sequence

from shardmill_workers.checkpoint.containers.folder import (
    POINTERS,
    RECORD_FILE,
    TRAINER_STATE,
    Folder,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.model_files import (
    CONFIG_FILE,
    NEVER_WANTED,
    OTHER_EXPORTS,
)
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import ADAPTER_CONFIG
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs.frameworks import framework_of
from shardmill_workers.checkpoint.jobs.sources import require_whole_run
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.pipeline.areas import matches
from shardmill_workers.storage import FileInfo, locations

_SIGNS_OF_A_RUN = (*POINTERS, TRAINER_STATE, "zero_to_fp32.py", "random_states_*.pkl", "data.pt")
_LEFT_BEHIND = (*POINTERS, RECORD_FILE, ".*")
_NOT_STATE = (".*", "__pycache__", "runs", "wandb", "mlruns", "*logs", "log", "tensorboard", "tb")
_STEPS = ("global_step*", "checkpoint-*", "tmp-checkpoint-*", "step[-_][0-9]*", "iter_[0-9]*")
_MODEL_OF_A_RUN = re.compile(r"actor|critic|pytorch_model(_\d+)?")
_OF_ACCELERATE = ("pytorch_model_fsdp_*", "optimizer_*")
"""The distributed checkpoints of its other models, which load on any number of ranks."""
_MOST_FILES = 10_000
_MOST_DEPTH = 8


class _Walk:
    """The files in a folder's subfolders, but for logs, other checkpoints and our own outputs."""

    def __init__(self, destination: str, is_wanted: Callable[[Folder], bool]) -> None:
        self._destination, self._is_wanted = locations.resolve(destination), is_wanted
        self.files: dict[str, FileInfo] = {}

    def _takes(self, folder: Folder) -> bool:
        framework = framework_of(folder)
        is_checkpoint = framework is not None and not framework.is_last_resort
        return (
            (not is_checkpoint or matches(folder.name, _OF_ACCELERATE))
            and RECORD_FILE not in folder.files
            and folder.files.keys().isdisjoint(POINTERS)
            and locations.resolve(folder.location) != self._destination
            and self._is_wanted(folder)
        )

    async def below(self, top: Folder, skipped: Sequence[str], path: str = "") -> None:
        for name in top.folders:
            if matches(name, (*_NOT_STATE, *_STEPS)) or name in skipped:
                continue
            if not self._takes(folder := await top.below(name)):
                continue
            refuse_broken_links(folder.listing.broken)
            self.files |= {f"{path}{name}/{own}": file for own, file in folder.files.items()}
            if len(self.files) > _MOST_FILES or path.count("/") >= _MOST_DEPTH:
                raise UnsupportedError(
                    f"the bundle would bring over {_MOST_FILES:,} files, or {_MOST_DEPTH} levels "
                    f"of folders, with {folder.location}; move that out of the run's folder"
                )
            await self.below(folder, (), f"{path}{name}/")


async def _add_model_files(
    files: OutputFiles, source: Source, destination: str, reader: Reader
) -> None:
    model, adapters = source.model_files, files.result.get("adapters", ())
    assert model is not None
    # Beside an adapter, a config would make the folder pass for a whole model.
    written = {output.name for output in files.outputs} | ({CONFIG_FILE} if adapters else set())
    for name, content in model.contents(reader).items():
        if name not in written:
            files.add_side_file(name, content)
    if not adapters and CONFIG_FILE not in written and model.config is None:
        files.warnings.append(
            f"--bundle found no config.json in {model.origin}; from_pretrained needs one"
        )

    def is_part(folder: Folder) -> bool:
        is_adapter = ADAPTER_CONFIG in folder.files
        return not matches(folder.name, _OF_ACCELERATE) and (bool(adapters) or not is_adapter)

    if model.folder:
        walk = _Walk(destination, is_part)
        await walk.below(model.folder, (*source.own, *OTHER_EXPORTS, *adapters))
        for name, file in walk.files.items():
            if name not in written and not matches(locations.name(name), NEVER_WANTED):
                files.add_side_file(name, reader.whole_file(file))


async def _add_run_files(
    files: OutputFiles, source: Source, destination: str, reader: Reader
) -> None:
    home = await Folder.read(source.home)
    if not any(matches(name, _SIGNS_OF_A_RUN) for name in home.files):
        return
    written = {output.name.partition("/")[0] for output in files.outputs}
    taken = {*source.own, *written, source.folder.name}
    if others := [n for n in home.folders if _MODEL_OF_A_RUN.fullmatch(n) and n not in taken]:
        raise UnsupportedError(
            f"{home.location} also holds {name_some(others)}, which the bundle would lack; "
            "convert each model's folder by itself, without --bundle"
        )

    def is_wanted(name: str) -> bool:
        return name not in taken and not matches(name, _LEFT_BEHIND)

    refuse_broken_links(link for link in home.listing.broken if is_wanted(locations.name(link)))
    walk = _Walk(destination, lambda _: True)
    await walk.below(home, list(taken))
    for name, file in ({n: f for n, f in home.files.items() if is_wanted(n)} | walk.files).items():
        files.add_side_file(name, reader.whole_file(file))


async def complete_bundle(
    files: OutputFiles, source: Source, destination: str, reader: Reader
) -> None:
    await require_whole_run(source.home)
    add = _add_model_files if files.bundle == "model" else _add_run_files
    await add(files, source, destination, reader)
