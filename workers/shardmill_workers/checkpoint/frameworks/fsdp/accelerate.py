"""The folders that Accelerate, and through it the Trainer, saves under FSDP: sharded or full."""

import re
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import Path, read_dcp
from shardmill_workers.checkpoint.containers.folder import (
    TRAINER_FOLDER,
    TRAINER_STATE,
    Folder,
    MissingFilesError,
    blame_file,
    read_json,
)
from shardmill_workers.checkpoint.containers.schedules import SCHEDULER_FILE
from shardmill_workers.checkpoint.containers.state_dicts import (
    Leaves,
    flatten,
    read_state,
    twins_in,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.fsdp import lora
from shardmill_workers.checkpoint.frameworks.fsdp.file_names import MODEL_FOLDER, OPTIMIZER_FOLDER
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError, name_some

_MODEL = re.compile(r"pytorch_model_fsdp(?:_(\d+))?(?:\.bin)?")
_OPTIMIZER = re.compile(r"optimizer(?:_(\d+))?(?:\.bin)?")


def _numbered(folder: Folder, pattern: re.Pattern[str]) -> dict[str, int]:
    matches = filter(None, map(pattern.fullmatch, (*folder.files, *folder.folders)))
    return {match[0]: int(match[1] or 0) for match in matches}


def _choose_model(folder: Folder, key: str | None) -> str:
    models = _numbered(folder, _MODEL)
    if not models and not any(name.startswith("pytorch_model_fsdp") for name in folder.files):
        is_sharded = OPTIMIZER_FOLDER in folder.folders
        raise MissingFilesError(
            folder.location, [MODEL_FOLDER if is_sharded else "pytorch_model_fsdp.bin"]
        )
    if not models:
        raise UnsupportedError(
            f"{folder.location} holds each rank's own state dict, which is not supported; "
            "save it with SHARDED_STATE_DICT and use_dcp, or with FULL_STATE_DICT"
        )
    chosen = [name for name in models if key in (None, name, name.removesuffix(".bin"))]
    if len(chosen) != 1:
        raise ShardmillError(
            f"{folder.location} has the models {name_some(models)}; choose one with --model-key"
        )
    return chosen[0]


@dataclass
class _Parts:
    folder: Folder
    reader: Reader
    leaves: Leaves = field(default_factory=dict)
    twins: dict[Path, Path] = field(default_factory=dict)
    signature: list[str] = field(default_factory=list)
    ranks: dict[int, dict[str, Any]] = field(default_factory=dict)

    async def add(self, name: str, key: str) -> None:
        if name in self.folder.files:
            file = await self.reader.open(self.folder.files[name], scalars=True)
            with blame_file(file.location):
                self.leaves.update(flatten(file, {key: file.tree}))
                self.twins |= twins_in({key: file.tree})
            self.signature.append(file.signature)
            return
        dcp = await read_dcp(await self.folder.below(name), self.reader)
        self.leaves |= await dcp.leaves()
        self.signature.append(dcp.signature)
        for rank in dcp.ranks():
            if (known := self.ranks.setdefault(rank["dp"], rank)) is not rank:
                known |= {count: known[count] + rank[count] for count in ("bytes", "elements")}


async def read(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
    model, parts = _choose_model(folder, wanted.model_key), _Parts(folder, reader)
    models, optimizers = _numbered(folder, _MODEL), _numbered(folder, _OPTIMIZER)
    await parts.add(model, "model")
    own = [name for name in optimizers if len(models) == 1 or optimizers[name] == models[model]]
    if wanted.optimizer and not optimizers and SCHEDULER_FILE in folder.files:
        raise MissingFilesError(folder.location, [OPTIMIZER_FOLDER])
    warnings = []
    for name in own:
        try:
            await parts.add(name, f"optimizer{optimizers[name] or ''}")
        except DamagedFileError as error:
            if wanted.optimizer:
                raise
            warnings.append(f"the weights were read without their optimizer: {error}")
    leaves = lora.with_live_names(parts.leaves) if wanted.optimizer else parts.leaves
    state = await read_state(leaves, folder.location, None, parts.twins)
    state.excludes_frozen = lora.is_adapter_alone([p.name for p in state.parameters])
    state.signature, state.warnings = parts.signature, warnings
    if file := folder.files.get(TRAINER_STATE):
        step = (await read_json(file)).get("global_step")
        state.step = step if type(step) is int else state.step
    elif TRAINER_FOLDER.fullmatch(folder.name) and not optimizers and wanted.optimizer:
        raise MissingFilesError(folder.location, [OPTIMIZER_FOLDER, TRAINER_STATE])
    if wanted.optimizer and (
        file := folder.files.get(SCHEDULER_FILE) or folder.files.get("scheduler.bin")
    ):
        state.scheduler = (await reader.open(file, scalars=True)).tree
    facts = {"layout": "sharded" if parts.ranks else "full", "ranks": list(parts.ranks.values())}
    return Source(folder, state, folder.location, [model, *own], facts)
