"""Source layouts. Each turns a folder's metadata into the same logical description."""

from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.files import Reader, interpreting
from shardmill_workers.checkpoint.folder import TagFolder
from shardmill_workers.checkpoint.layouts.native import describe_native
from shardmill_workers.checkpoint.layouts.universal import describe_universal


async def describe(folder: TagFolder, reader: Reader, *, every_file: bool = False) -> Checkpoint:
    """`every_file` also opens those that the description does not need, to see them whole."""
    with interpreting(folder.location):
        if folder.is_universal:
            checkpoint = await describe_universal(folder, reader)
        else:
            checkpoint = await describe_native(folder, reader)
    if every_file:
        opened = {file.info for file in checkpoint.files}
        await reader.open_all([f for f in folder.torch_files if f not in opened], shares_tree=True)
    return checkpoint
