"""`--format dcp`: what torch's `get_state_dict` gives, under "model" and "optimizer"."""

from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.peft_names import file_key
from shardmill_workers.checkpoint.architectures.prefixes import names_in
from shardmill_workers.checkpoint.containers.dcp_writer import DcpWriter
from shardmill_workers.checkpoint.containers.folder import TRAINER_STATE, Folder
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.schedules import (
    SCHEDULER_FILE,
    portable_schedule,
    regrouped,
    regrouped_file,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.fsdp.file_names import MODEL_FOLDER, OPTIMIZER_FOLDER
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.state import (
    STEP,
    WEIGHT,
    Parameter,
    TrainingState,
    plain_settings,
)
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import as_number, float_tensor, scalar_tensor
from shardmill_workers.transfer.outputs import Output

_DEFAULTS = {"maximize": False, "differentiable": False, "foreach": None, "fused": None}
_ADAM_DEFAULTS = {**_DEFAULTS, "amsgrad": False, "capturable": False}
"""`dcp.load` asks for every setting of torch's optimizers, which other implementations lack."""


def torch_states(parameter: Parameter) -> dict[str, Any]:
    """Its optimizer states as torch's optimizers want them: the step too is a tensor."""
    states = {}
    for name, value in parameter.scalars.items():
        number = as_number(value)
        is_count = name == STEP and type(number) in (int, float)
        states[name] = float_tensor(number) if is_count else scalar_tensor(value) or value
    return states | {name: t for name, t in parameter.states.items() if name != WEIGHT}


def torch_settings(state: TrainingState, group: dict[str, Any]) -> dict[str, Any]:
    settings = plain_settings(group)
    known: dict[str, Any] = _DEFAULTS if "dampening" in settings else {}
    if "betas" in settings:
        # In doubt False, which torch's Adam keeps and its AdamW sets right as it loads.
        known = _ADAM_DEFAULTS | {"decoupled_weight_decay": bool(state.is_decoupled(settings))}
    return settings | {key: value for key, value in known.items() if key not in settings}


def widened(state: TrainingState) -> TrainingState:
    parameters = [p if p.role == "buffer" else p.viewed(Tensor.widened) for p in state.parameters]
    return replace(state, parameters=parameters)


def _add_model(writer: DcpWriter, state: TrainingState) -> None:
    for parameter in state.parameters:
        writer.add(("model", parameter.name), parameter.weight)
    # A state dict has a tied tensor under each of its names, and torch asks for them all.
    for name, stored in state.aliases.items():
        writer.share(("model", name), f"model.{stored}")


def _add_optimizer(writer: DcpWriter, state: TrainingState, is_scheduled: bool) -> None:
    for parameter in state.having("trained") if state.groups else ():
        for name, value in torch_states(parameter).items():
            writer.add(("optimizer", "state", parameter.name, name), value)
    for index, group in enumerate(state.groups):
        settings = torch_settings(state, group)
        if is_scheduled and "lr" in settings:
            settings.setdefault("initial_lr", settings["lr"])
        settings["params"] = [p.name for p in state.parameters if p.group == index]
        for key, value in settings.items():
            writer.add(("optimizer", "param_groups", index, key), value)
    if state.groups:
        notes = {"step": state.step, "samples": state.samples, "is_ordered": state.is_ordered}
        writer.notes = {key: note for key, note in notes.items() if note is not None}


async def _trainer_folder(source: Source, state: TrainingState, reader: Reader) -> OutputFiles:
    files, model, optimizer = OutputFiles([], [], bundle="run"), DcpWriter(), DcpWriter()
    home = await Folder.read(source.home)
    is_trainers = TRAINER_STATE in home.files
    trained = {
        name: file_key(name) for name in state.named("trained") if is_trainers and state.groups
    }
    _add_model(model, state.renamed({name: trained.get(name, name) for name in names_in(state)}))
    if is_trainers and len(state.groups) == 1:
        # It always has a group without decay, which DeepSpeed drops if it is empty, as LoRA's is.
        groups = [*state.groups, state.groups[0] | {"weight_decay": 0.0}]
        state = replace(state, groups=groups, scheduler=regrouped(state.scheduler, 1, [0, 0]))
        files.outputs += await regrouped_file(source.home, 1, [0, 0], reader)
    _add_optimizer(optimizer, state, is_scheduled=True)
    for writer, folder in ((optimizer, OPTIMIZER_FOLDER), (model, MODEL_FOLDER))[
        not state.groups :
    ]:
        (own := writer.finish()).move_into(folder)
        files.take(own)
    files.rivals += ["pytorch_model_fsdp*.bin", "optimizer.*", "*/*_states.pt"]
    if state.groups and is_trainers and SCHEDULER_FILE not in home.files:
        # Without one, the Trainer silently loads no optimizer. DeepSpeed's own saves no such file.
        files.outputs.append(Output(SCHEDULER_FILE, torch_file(portable_schedule(state))))
    return files


async def write_dcp(source: Source, is_bundle: bool, reader: Reader) -> OutputFiles:
    state = widened(source.state) if source.state.groups else source.state
    if is_bundle:
        files = await _trainer_folder(source, state, reader)
    else:
        _add_model(writer := DcpWriter(), state)
        _add_optimizer(writer, state, is_scheduled=False)
        files = writer.finish()
    if state.excludes_frozen and not is_bundle:
        files.warnings.append(
            "the checkpoint was saved without its frozen parameters, so the output lacks them "
            "too; load it with allow_partial_load"
        )
    return files
