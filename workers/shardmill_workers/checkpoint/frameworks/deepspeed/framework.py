"""DeepSpeed's row of the table of frameworks."""

from typing import Any

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.storage import FileInfo


class DeepSpeed(Framework):
    name = "deepspeed"
    formats = ("universal", "zero")

    def detect(self, folder: Folder) -> bool:
        tag = TagFolder.of(folder)
        return bool(tag.torch_files or tag.parts)

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        from shardmill_workers.checkpoint.frameworks.deepspeed.source import read_source

        return await read_source(folder, reader, wanted)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        from shardmill_workers.checkpoint.frameworks.deepspeed.writing.formats import (
            write_deepspeed,
        )

        return await write_deepspeed(source, request, reader)

    async def describe_incomplete(self, folder: Folder) -> dict[str, Any]:
        from shardmill_workers.checkpoint.frameworks.deepspeed.inspection import incomplete_facts

        return await incomplete_facts(TagFolder.of(folder))

    async def torch_files(self, folder: Folder) -> list[FileInfo]:
        from shardmill_workers.checkpoint.frameworks.deepspeed.reading.universal import state_files

        tag = TagFolder.of(folder)
        return [*tag.torch_files, *(await state_files(tag)).values()]
