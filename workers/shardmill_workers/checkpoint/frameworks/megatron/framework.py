"""Megatron's row of the table of frameworks."""

from shardmill_workers.checkpoint.containers.folder import METADATA_FILE, Folder, is_dcp
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.frameworks.megatron.file_names import (
    BACKEND_FILE,
    COMMON_FILE,
    is_legacy,
)
from shardmill_workers.checkpoint.requests import ConvertRequest


class Megatron(Framework):
    name = "megatron"
    formats = ("megatron",)

    def detect(self, folder: Folder) -> bool:
        is_iteration = folder.name.startswith("iter_") or folder.name == "release"
        has_own = COMMON_FILE in folder.files or (is_dcp(folder) and BACKEND_FILE in folder.files)
        is_begun = is_iteration and is_dcp(folder) and METADATA_FILE not in folder.files
        return has_own or is_begun or is_legacy(folder)

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        from shardmill_workers.checkpoint.frameworks.megatron.source import read_source

        return await read_source(folder, reader, wanted)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        from shardmill_workers.checkpoint.frameworks.megatron.writing import write_megatron

        source.state.require_optimizer_states()
        return await write_megatron(source, request, reader)
