"""An iteration of either format, as the source of a job."""

from typing import Any

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.frameworks.megatron.assembly import States, training_state
from shardmill_workers.checkpoint.frameworks.megatron.dist import (
    open_dist,
)
from shardmill_workers.checkpoint.frameworks.megatron.file_names import MODEL_FOLDER, is_legacy
from shardmill_workers.checkpoint.frameworks.megatron.legacy import (
    open_legacy,
)
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.storage import locations


class _Source(Source):
    @property
    def model_folder(self) -> str:
        return locations.join(self.home, MODEL_FOLDER)


async def read_source(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
    saved = await (open_legacy if is_legacy(folder) else open_dist)(folder, reader)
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
