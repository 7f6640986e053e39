"""Stage 0: the model states hold the whole optimizer, which numbers its parameters.

Nothing records their names. They are matched by order, shape and value, and only where exactly
one match is possible.
"""

from typing import Any

from shardmill_workers.checkpoint.containers.positions import UnmatchedError, match_in_order
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group, Optimizer
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import StateDict, find_aliases
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.states import is_scalar
from shardmill_workers.checkpoint.state import WEIGHT, Parameter
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import is_wrapped
from shardmill_workers.checkpoint.tensor.sampling import SAMPLE_BYTES, rounds_to
from shardmill_workers.formats.inert import Global, new_object
from shardmill_workers.formats.torch_pickle import as_view
from shardmill_workers.transfer.fetching import peek

_SCALER_KEYS = ("last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis", "cur_iter")


def _parameter(
    file: TorchFile, name: str, weight: Tensor, saved: dict[str, Any], group: int, start: int = 0
) -> Parameter:
    parameter = Parameter(name, {WEIGHT: weight}, group=group)
    for state, value in saved.items():
        if not state.isidentifier() or state == WEIGHT or is_wrapped(value):
            raise UnmatchedError
        if is_scalar(file, state, value) and (
            weight.shape or state == "step" or not as_view(value)
        ):
            parameter.scalars[state] = value
        elif (tensor := file.required_tensor(value)).numel >= start + weight.numel:
            parameter.states[state] = tensor.flat_slice(start, weight.shape)
        else:
            raise UnmatchedError
    return parameter


async def _read_flattened(
    file: TorchFile, masters: list[Tensor], inner: dict[str, Any], weights: dict[str, Tensor]
) -> list[list[Parameter]]:
    """DeepSpeed's fused 16-bit optimizer: the model's weights are views of one vector a group."""
    vectors: dict[object, list[tuple[int, str]]] = {}
    for name in weights:
        if view := as_view(file.tree["module"][name]):
            vectors.setdefault(view.storage, []).append((view.offset, name))
    groups = []
    for index, master in enumerate(masters):
        fitting = []
        for places in vectors.values():
            if sum(weights[name].numel for _, name in places) == master.numel:
                pairs = [(master.flat_slice(at, weights[n].shape), weights[n]) for at, n in places]
                fitting += [sorted(places)] if all(await rounds_to(pairs)) else []
        if len(fitting) != 1:
            raise UnmatchedError
        saved = inner["state"].get(inner["param_groups"][index]["params"][0], {})
        groups.append(
            [
                _parameter(file, name, master.flat_slice(at, weights[name].shape), saved, index, at)
                for at, name in fitting[0]
            ]
        )
    return groups


async def _read_separate(
    file: TorchFile,
    masters: list[list[Tensor]] | None,
    inner: dict[str, Any],
    weights: dict[str, Tensor],
) -> list[list[Parameter]]:
    settings = inner["param_groups"]
    saved = [[inner["state"].get(number, {}) for number in group["params"]] for group in settings]
    shapes = [
        [{v.shape for v in map(as_view, state.values()) if v and v.shape} for state in group]
        for group in saved
    ]
    samples: dict[object, bytes] = {}
    if masters and weights:
        dtype = next(iter(weights.values())).dtype
        sampled: dict[object, Tensor] = {
            (index, place): master
            for index, g in enumerate(masters)
            for place, master in enumerate(g)
        }
        sampled.update(weights)
        contents = [tensor.cast(dtype, "").content for tensor in sampled.values()]
        samples = dict(zip(sampled, await peek(contents, SAMPLE_BYTES), strict=True))

    def fits(group: int, place: int, name: str) -> bool:
        if masters and masters[group][place].shape != weights[name].shape:
            return False
        is_equal = samples.get((group, place)) == samples.get(name)
        return is_equal and shapes[group][place] <= {weights[name].shape}

    stated = [list(group.get("param_names") or ()) for group in settings]
    if all(
        len(n) == len(g) and set(n) <= weights.keys() for n, g in zip(stated, saved, strict=True)
    ):
        names = stated
    else:
        names = match_in_order(list(weights), [len(group) for group in saved], fits)
    return [
        [
            _parameter(
                file,
                name,
                masters[index][place] if masters else weights[name],
                saved[index][place],
                index,
            )
            for place, name in enumerate(group)
        ]
        for index, group in enumerate(names)
    ]


def _loss_scaler(saved: dict[str, Any]) -> dict[str, Any]:
    """ZeRO keeps as an object what stage 0 keeps as numbers."""
    if not saved.get("dynamic_loss_scale"):
        return {}
    state = {
        "min_scale": 1,
        "delayed_shift": 1,
        "cur_hysteresis": 1,
        "consecutive_hysteresis": False,
    }
    state |= {key: saved[key] for key in ("cur_scale", *_SCALER_KEYS) if key in saved}
    scaler = new_object(
        "deepspeed.runtime.fp16.loss_scaler",
        "DynamicLossScaler",
        **state,
        dynamic=True,
        raise_error_at_min_scale=True,
        dtype=Global("torch", "float16"),
    )
    return {"loss_scaler": scaler, "dynamic_loss_scale": True, "overflow": False}


async def read_stage0(file: TorchFile, state_dict: StateDict) -> Optimizer:
    saved = file.tree.get("optimizer")
    left_out = {*(file.tree.get("buffer_names") or ()), *find_aliases(file.tree, state_dict, ())}
    weights = {n: t for n, t in state_dict.tensors.items() if n not in left_out}
    try:
        if not saved:
            raise UnmatchedError
        inner = saved.get("optimizer_state_dict", saved)
        if "param_groups" not in inner:
            raise UnmatchedError
        if "fp32_groups_flat" in saved:
            vectors = [file.required_tensor(vector) for vector in saved["fp32_groups_flat"]]
            groups = await _read_flattened(file, vectors, inner, weights)
        else:
            masters = [[file.required_tensor(t) for t in g] for g in saved.get("fp32_groups", ())]
            groups = await _read_separate(file, masters or None, inner, weights)
    except UnmatchedError:
        parameters = [
            Parameter(name, {WEIGHT: tensor}, group=0) for name, tensor in weights.items()
        ]
        unsupported_reason = (
            f"{file.location} is a stage 0 checkpoint whose optimizer states cannot be matched "
            "to parameter names beyond doubt (give the optimizer `named_parameters()`, or save "
            "under stage 1)"
            if saved
            else f"{file.location} has no optimizer state, and no *_optim_states.pt is beside it"
        )
        return Optimizer([Group(0, [parameters])], [{"params": [0]}], {}, unsupported_reason)
    settings = [
        {**{k: v for k, v in group.items() if k != "param_names"}, "params": [index]}
        for index, group in enumerate(inner["param_groups"])
    ]
    extras = _loss_scaler(saved) | {key: saved[key] for key in ("clip_grad",) if key in saved}
    return Optimizer(
        [Group(i, [group]) for i, group in enumerate(groups) if group], settings, extras
    )
