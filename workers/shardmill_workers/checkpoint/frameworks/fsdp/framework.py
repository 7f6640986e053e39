"""FSDP's row of the table of frameworks."""

import re
from typing import Any

from shardmill_workers.checkpoint.containers.folder import Folder, is_dcp
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.fsdp.file_names import (
    MODEL_FOLDER,
    OPTIMIZER_FOLDER,
    is_accelerate,
    is_verl,
)
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.requests import ConvertRequest

_RANK_FILE = re.compile(r"__(\d+)_\d+\.distcp|\w+_world_size_\d+_rank_(\d+)\.pt")


class Fsdp(Framework):
    name = "fsdp"
    formats = ("dcp", "verl")

    def detect(self, folder: Folder) -> bool:
        return is_dcp(folder) or is_accelerate(folder) or is_verl(folder)

    def has_keyed_models(self, folder: Folder) -> bool:
        return not is_verl(folder)

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        if is_verl(folder):
            from shardmill_workers.checkpoint.frameworks.fsdp.verl import read
        elif is_accelerate(folder):
            from shardmill_workers.checkpoint.frameworks.fsdp.accelerate import read
        else:
            from shardmill_workers.checkpoint.frameworks.fsdp.plain_dcp import read
        return await read(folder, reader, wanted)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        from shardmill_workers.checkpoint.frameworks.fsdp.dcp_writing import write_dcp
        from shardmill_workers.checkpoint.frameworks.fsdp.verl_writing import write_verl

        source.state.require_optimizer_states()
        if request.dp is not None:
            return await write_verl(source, request.dp, request.bundle, reader)
        return await write_dcp(source, request.bundle, reader)

    async def describe_incomplete(self, folder: Folder) -> dict[str, Any]:
        parts = (MODEL_FOLDER, OPTIMIZER_FOLDER)
        folders = [folder, *[await folder.below(name) for name in parts if name in folder.folders]]
        ranks: dict[int, dict[str, Any]] = {}
        for name, file in (item for own in folders for item in own.files.items()):
            if match := _RANK_FILE.fullmatch(name):
                own = {"mp": 0, "dp": (number := int(match[1] or match[2])), "file": name}
                unknown = {"bytes": 0, "elements": None, "padding": None}
                ranks.setdefault(number, own | unknown)["bytes"] += file.size
        return {"ranks": [ranks[number] for number in sorted(ranks)]}
