"""`--bundle`: the output as a tag folder in a run folder, with its pointers."""

from fnmatch import fnmatchcase

from shardmill_workers.checkpoint.containers.folder import (
    ITERATION_FILE,
    POINTERS,
    RECORD_FILE,
    Folder,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.interface import Source

_NOT_EXTRAS = (*POINTERS, RECORD_FILE, ".*", "*_states.pt")


def _tag(source: Source, checkpoint: Checkpoint, home: Folder) -> str:
    """Frameworks look for the name that they chose; the Trainer for `global_step*`."""
    if not isinstance(source.state.native, Checkpoint):
        return f"global_step{checkpoint.step}"
    is_converted = checkpoint.layout == "universal" or RECORD_FILE in source.folder.files
    is_converted &= RECORD_FILE not in home.files  # a bundle's is right
    is_renamed = is_converted and checkpoint.step is not None
    return f"global_step{checkpoint.step}" if is_renamed else source.folder.name


async def make_run_folder(
    files: OutputFiles, source: Source, checkpoint: Checkpoint, reader: Reader
) -> None:
    home = await Folder.read(source.home)
    if isinstance(source.state.native, Checkpoint):
        refuse_broken_links(
            link
            for link in source.folder.listing.broken
            if "/." not in link[len(source.folder.location) :]
        )
        for name, file in source.folder.files.items():
            if not any(fnmatchcase(name, pattern) for pattern in _NOT_EXTRAS):
                files.add_side_file(name, reader.whole_file(file))
    files.move_into(tag := _tag(source, checkpoint, home))
    # Another tag folder may hold the steps of a run that was resumed from an earlier bundle.
    files.rivals += ["*/*_states.pt", *POINTERS]
    iteration = checkpoint.metadata.get("iteration")
    if type(iteration) is int or ITERATION_FILE in home.files:
        number = iteration if type(iteration) is int else checkpoint.step
        files.add_marker(ITERATION_FILE, str(number).encode())
    if files.pointer:
        files.add_marker(files.pointer, tag.encode(errors="surrogateescape"))
    files.pointer, files.bundle, files.result["tag"] = None, "run", tag
