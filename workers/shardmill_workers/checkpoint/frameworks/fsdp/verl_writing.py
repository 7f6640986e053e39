"""`--format verl`: the files that verl's `FSDPCheckpointManager` loads on N ranks, under FSDP2."""

import json
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import (
    ITERATION_FILE,
    RECORD_FILE,
    Folder,
    refuse_broken_links,
)
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.schedules import portable_schedule
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.fsdp import verl
from shardmill_workers.checkpoint.frameworks.fsdp.dcp_writing import (
    torch_settings,
    torch_states,
    widened,
)
from shardmill_workers.checkpoint.frameworks.fsdp.file_names import is_verl
from shardmill_workers.checkpoint.frameworks.fsdp.shards import new_dtensor, new_mesh
from shardmill_workers.checkpoint.frameworks.fsdp.verl import (
    CONFIG_FILE,
    MODEL_FOLDER,
    STEP_FOLDER,
    VerlRun,
    file_name,
)
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.storage import locations
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output


def _require_positions(state: TrainingState) -> None:
    """verl gives its optimizer `model.parameters()`, and loads the states by position."""
    if not state.groups or isinstance(state.native, VerlRun):
        return
    if len(state.groups) > 1:
        cause = f"this checkpoint has {len(state.groups)} groups"
    elif frozen := state.named("frozen"):
        cause = f"this checkpoint's does not train {name_some(frozen)}"
    elif not state.is_ordered:
        cause = "this checkpoint does not settle that order"
    else:
        return
    raise UnsupportedError(
        "--format verl needs all the model's parameters in one optimizer group, in their own "
        f"order, and {cause}; --format hf gives the weights, from which verl starts a new optimizer"
    )


def _rank_trees(state: TrainingState, run: VerlRun, ranks: int, rank: int) -> dict[str, Any]:
    mesh = new_mesh(run.mesh, ranks, rank)

    def cut(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_whole = name in run.whole or not value.shape
        return pickled(value) if is_whole else new_dtensor(value, mesh, ranks, rank)

    model = Ordered((p.name, cut(p.name, p.weight)) for p in state.parameters)
    model.update((name, model[stored]) for name, stored in state.aliases.items())
    model.states = run.module_states
    listed = sorted(
        (p for p in state.parameters if p.group is not None), key=lambda p: p.group or 0
    )
    states = {
        number: {name: cut(p.name, value) for name, value in torch_states(p).items()}
        for number, p in enumerate(listed)
        if p.role == "trained"
    }
    groups = [
        torch_settings(state, group)
        | {"params": [n for n, p in enumerate(listed) if p.group == index]}
        for index, group in enumerate(state.groups)
    ]
    optimizer = {"optim": {"state": states, "param_groups": groups}} if groups else {}
    return {"model": model, **optimizer}


async def _add_own_files(files: OutputFiles, source: Source, reader: Reader) -> None:
    """The config and tokenizer, and whatever else a verl run keeps beside its shards."""
    folder = source.folder.location
    refuse_broken_links(source.folder.listing.broken)
    for file in await storage.walk(folder):
        name = locations.relative(file.location, folder)
        is_shard = "_world_size_" in name or name in (CONFIG_FILE, RECORD_FILE)
        if not is_shard and "/." not in f"/{name}":
            files.add_side_file(name, reader.whole_file(file))


async def _model_files(source: Source, ranks: int, reader: Reader) -> OutputFiles:
    _require_positions(state := source.state)
    files = OutputFiles([], [], result={"dp": ranks}, rivals=["*_world_size_*_rank_*.pt"])
    if isinstance(run := state.native, VerlRun):
        await _add_own_files(files, source, reader)
    else:
        state, run = widened(state), VerlRun(None, set(state.named("buffer")), [], ())
        if state.config is not None:
            text = json.dumps(state.config, indent=2).encode()
            files.add_side_file(f"{MODEL_FOLDER}/config.json", Constant(text))
    extras = [reader.whole_file(file) for file in run.extras]
    for rank in range(ranks):
        for kind, tree in _rank_trees(state, run, ranks, rank).items():
            files.outputs.append(Output(file_name(kind, ranks, rank), torch_file(tree)))
        extra = (
            [extras[rank % len(extras)]]
            if extras
            else torch_file({"lr_scheduler": portable_schedule(state) if state.groups else None})
        )
        files.outputs.append(Output(file_name("extra_state", ranks, rank), extra))
    files.markers.append(file_name("model", ranks, 0))
    files.add_marker(CONFIG_FILE, json.dumps({"FSDP_version": 2, "world_size": ranks}).encode())
    return files


async def _add_step_files(files: OutputFiles, source: Source, ranks: int, reader: Reader) -> None:
    """The data loader's state, and the other models of the step, such as PPO's critic."""
    step = await Folder.read(locations.parent(source.folder.location))
    refuse_broken_links(step.listing.broken)
    for name, file in step.files.items():
        if not name.startswith("."):
            files.add_side_file(name, reader.whole_file(file))
    for name in sorted(step.folders.keys() - {source.folder.name}):
        if is_verl(folder := await step.below(name)) and RECORD_FILE not in folder.files:
            other = await verl.read(folder, reader, Wanted())
            other.state.require_optimizer_states()
            source.state.signature += other.state.signature
            (own := await _model_files(other, ranks, reader)).move_into(name)
            files.take(own)


async def write_verl(source: Source, ranks: int, is_bundle: bool, reader: Reader) -> OutputFiles:
    """A bundle is a run's folder: what verl's trainer takes as `default_local_dir`."""
    files, step = await _model_files(source, ranks, reader), source.state.step or 0
    if not source.state.groups:
        files.warnings.append(
            "the source has no optimizer state, which verl asks for unless its "
            "checkpoint.load_contents is [model]"
        )
    if not is_bundle:
        return files
    is_own = isinstance(source.state.native, VerlRun)
    if is_own and STEP_FOLDER.fullmatch(locations.name(locations.parent(source.folder.location))):
        files.move_into(source.folder.name)
        await _add_step_files(files, source, ranks, reader)
    elif not is_own or not STEP_FOLDER.fullmatch(source.folder.name):  # SFT saves no "actor"
        files.move_into("actor")
    files.move_into(tag := f"global_step_{step}")
    files.add_marker(ITERATION_FILE, str(step).encode())
    files.rivals.append("global_step_*/*")  # a run that has trained on here would be set back
    files.result["tag"] = tag
    return files
