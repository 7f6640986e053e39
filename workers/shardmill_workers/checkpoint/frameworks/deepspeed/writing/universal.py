"""A universal checkpoint that DeepSpeed loads under stage 1, 2 or 3, whichever wrote the source."""

from collections.abc import Iterator
from typing import Any

from shardmill_workers.checkpoint.containers.folder import LATEST_UNIVERSAL
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.containers.torch_writer import TorchTemplate, torch_file
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint, pickled_shapes
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import stage3
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.universal import (
    OPTIMIZER_FILE,
    ORIGIN_KEY,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import model_file_name
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.loader_faults import check_loader
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import pickled
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.torch_pickle import as_view, new_tensor
from shardmill_workers.storage import locations
from shardmill_workers.transfer.outputs import Output, Segment

_MOST_NAME_BYTES = 255


class _StateFiles:
    """Most files differ only in their data, so each kind is pickled and laid out once."""

    def __init__(self, bare: bool) -> None:
        self._bare = bare
        self._templates: dict[object, TorchTemplate] = {}
        self._scalars: dict[int, list[Segment]] = {}

    def _tensor(self, tensor: Tensor, hints: dict[str, Any]) -> list[Segment]:
        kind = (tensor.dtype, tensor.shape, repr(hints))
        if kind not in self._templates:
            # Only a dict can tell the loader to cut experts.
            is_bare = self._bare and not hints.get("is_expert_param")
            saved = new_tensor(tensor.dtype, (tensor.numel,) if is_bare else tensor.shape, None)
            self._templates[kind] = TorchTemplate(saved if is_bare else {"param": saved, **hints})
        return self._templates[kind].segments(lambda _: tensor.content)

    def of(self, parameter: Parameter) -> Iterator[Output]:
        name = parameter.name
        _require_usable(name)
        for state, tensor in parameter.states.items():
            wide = tensor.widened() if state == WEIGHT else tensor
            yield Output(f"zero/{name}/{state}.pt", self._tensor(wide, parameter.hints))
        # The loader takes every file here but the step's for a tensor of the parameter's size.
        if (step := parameter.scalars.get(STEP)) is not None:
            if id(step) not in self._scalars:
                self._scalars[id(step)] = torch_file(step)
            yield Output(f"zero/{name}/{STEP}.pt", self._scalars[id(step)])


def _require_usable(name: str) -> None:
    parts = name.split("/")
    is_short = all(len(part.encode(errors="replace")) <= _MOST_NAME_BYTES for part in parts)
    is_safe = locations.is_safe_relative(name) and name.isprintable()
    if not (is_short and is_safe) or parts[0] == OPTIMIZER_FILE:
        raise UnsupportedError(
            f"the parameter {name!r:.300} cannot name a folder of a universal checkpoint; "
            "use --format zero or safetensors"
        )


def _optimizer_state(checkpoint: Checkpoint, model: TrainingState) -> dict[str, Any]:
    optimizer, step = checkpoint.shards[0].optimizer, checkpoint.optimizer_step
    frozen = [parameter for parameter in model.parameters if parameter.role == "frozen"]
    other_scalars = {
        parameter.name: others
        for parameter in model.parameters
        if (others := {key: value for key, value in parameter.scalars.items() if key != STEP})
    }
    groups = [*model.groups, *({"params": []} for _ in range(checkpoint.spare_groups))]
    return {
        "ds_version": checkpoint.metadata.get("ds_version"),
        **optimizer.extras,
        "param_groups": groups,
        stage3.STATES_KEY: {
            "state": {0: {STEP: 0 if step is None else step}},
            "param_groups": groups,
        },
        ORIGIN_KEY: {
            "version": 1,
            "stage": checkpoint.stage,
            "aliases": model.aliases,
            "buffers": model.named("buffer"),
            "frozen": {parameter.name: parameter.weight.dtype.name for parameter in frozen},
            "groups": {p.name: p.group for p in model.parameters if p.role == "trained"},
            "scalars": other_scalars,
            "shapes": {parameter.name: parameter.shape for parameter in model.parameters},
            **({"is_unordered": True} if checkpoint.is_unordered else {}),
        },
    }


def _model_states(checkpoint: Checkpoint, model: TrainingState, file: TorchFile) -> dict[str, Any]:
    tree = dict(file.tree)
    if checkpoint.layout == "stage0":
        groups = checkpoint.shards[0].optimizer.groups
        tree |= {"optimizer": None, "param_shapes": [pickled_shapes(g.parameters) for g in groups]}
    # Pipelines and experts keep buffers in other files, which the universal loader never opens.
    module = tree["module"] if isinstance(tree.get("module"), dict) else {}
    buffers = (p for p in model.parameters if p.role == "buffer" and p.name not in module)
    if elsewhere := {buffer.name: pickled(buffer.weight) for buffer in buffers}:
        tree["module"] = {**module, **elsewhere}
    return tree


def _without_weights(tree: dict[str, Any], model: TrainingState) -> dict[str, Any]:
    if not isinstance(tree.get("module"), dict):
        return tree
    buffers = set(model.named("buffer"))
    module = {
        name: value
        for name, value in tree["module"].items()
        if name in buffers or (view := as_view(value)) is None or not view.span
    }
    return {**tree, "module": module, "frozen_param_fragments": None}


def write_universal(
    checkpoint: Checkpoint, model: TrainingState, request: ConvertRequest
) -> OutputFiles:
    is_stage3 = checkpoint.stage == 3
    files = _StateFiles(request.bare)
    outputs = [o for p in model.parameters if p.role != "buffer" for o in files.of(p)]
    for mp, file in enumerate(checkpoint.model_states):
        tree = _model_states(checkpoint, model, file)
        names = [model_file_name(mp), model_file_name(mp, 0)][:: -1 if is_stage3 else 1]
        outputs.append(Output(names[0], torch_file(tree)))
        outputs.append(Output(names[1], torch_file(_without_weights(tree, model))))
    marker = f"zero/{OPTIMIZER_FILE}"
    outputs.append(Output(marker, torch_file(_optimizer_state(checkpoint, model))))
    warnings = check_loader(checkpoint, model, request.allow_loader_faults)
    rivals = ["*optim_states.pt", "mp_rank_*_model_states.pt", "zero/*"]
    return OutputFiles(outputs, [marker], LATEST_UNIVERSAL, warnings=warnings, rivals=rivals)
