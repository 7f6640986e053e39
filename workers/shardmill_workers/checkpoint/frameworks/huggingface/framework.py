"""Hugging Face's row of the table of frameworks."""

from fnmatch import fnmatchcase

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import holds_weights
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.storage import FileInfo


class HuggingFace(Framework):
    name = "huggingface"
    formats = ("hf", "safetensors", "torch")
    is_last_resort = True

    def detect(self, folder: Folder) -> bool:
        return holds_weights(folder)

    def has_keyed_models(self, folder: Folder) -> bool:
        return folder.chosen is not None and not folder.chosen.location.endswith(".safetensors")

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        from shardmill_workers.checkpoint.frameworks.huggingface.reading import read_weights

        return await read_weights(folder, reader, wanted)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        from shardmill_workers.checkpoint.frameworks.huggingface.writing import write_weights

        return await write_weights(source, request, reader)

    async def torch_files(self, folder: Folder) -> list[FileInfo]:
        return [file for name, file in folder.files.items() if fnmatchcase(name, "*model*.bin")]
