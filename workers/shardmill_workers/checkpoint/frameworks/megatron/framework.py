"""Megatron's row of the table of frameworks."""

from dataclasses import dataclass
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import METADATA_FILE, is_dcp
from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Framework, Source, Wanted
from shardmill_workers.checkpoint.frameworks.megatron.assembly import States, training_state
from shardmill_workers.checkpoint.frameworks.megatron.dist import (
    BACKEND_FILE,
    COMMON_FILE,
    open_dist,
)
from shardmill_workers.checkpoint.frameworks.megatron.legacy import (
    RANK_FOLDER,
    open_legacy,
)
from shardmill_workers.checkpoint.frameworks.megatron.writing import MODEL_FOLDER, write_megatron
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.storage import locations


@dataclass
class _Source(Source):
    @property
    def model_folder(self) -> str:
        return locations.join(self.home, MODEL_FOLDER)


def _has_rank_folders(folder: Folder) -> bool:
    return any(map(RANK_FOLDER.fullmatch, folder.folders))


class Megatron(Framework):
    name = "megatron"
    formats = ("megatron",)

    def detect(self, folder: Folder) -> bool:
        is_iteration = folder.name.startswith("iter_") or folder.name == "release"
        has_own = COMMON_FILE in folder.files or (is_dcp(folder) and BACKEND_FILE in folder.files)
        is_begun = is_iteration and is_dcp(folder) and METADATA_FILE not in folder.files
        return has_own or is_begun or _has_rank_folders(folder)

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        saved = await (open_legacy if _has_rank_folders(folder) else open_dist)(folder, reader)
        run, states, problem = saved.run, dict[str, States](), None
        narrowest = min((weight.dtype.size for weight in saved.weights.values()), default=0)
        # The model's own weights need no proof, so masters are read only where they say more.
        wants_masters = wanted.dtype is not None and wanted.dtype.size > narrowest
        if wanted.optimizer or wants_masters:
            try:
                states = await saved.states()
            except UnsupportedError as error:
                problem = f"{folder.location}: {error}"
        state = training_state(saved.weights, states, run, saved.left_out)
        state.no_optimizer, state.signature = problem, saved.signature
        if problem and not wanted.optimizer:
            state.warnings.append(f"{problem}; the model's own weights were exported")
        facts: dict[str, Any] = {
            "dp": run.saved.get("data_parallel_size"),
            "tp": run.size("tensor_model"),
            "pp": run.size("pipeline_model"),
            "ep": run.size("expert_model"),
            **saved.facts,
        }
        return _Source(folder, state, folder.location, list(folder.files), facts)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        source.state.require_optimizer_states()
        return await write_megatron(source, request, reader)
