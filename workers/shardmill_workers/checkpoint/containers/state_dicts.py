"""Finds the model and its optimizer in a nested state dict, however its user arranged them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import NOTES, Path
from shardmill_workers.checkpoint.containers.named_weights import weights_only
from shardmill_workers.checkpoint.containers.optimizer_dicts import (
    SavedOptimizer,
    attach,
    find_optimizers,
)
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import (
    as_number,
    is_wrapped,
    pickled,
    scalar_tensor,
)
from shardmill_workers.checkpoint.tensor.sampling import samples_of
from shardmill_workers.errors import ShardmillError, UnsupportedError, name_some
from shardmill_workers.formats.torch_pickle import View, as_view

Leaves = dict[Path, Any]
"""Tensors, and other values as they were pickled."""

NOT_TIED = "{names} looked tied to another weight, but differs from it, which is not supported"
_NOT_MODELS = re.compile(r"rng|random|data_?loader|sampler|schedul|scaler|callback|loops", re.I)
_PLAIN_WORDS = {"model", "module", "net", "state", "dict"}
_STEP_KEYS = ("global_step", STEP, "iteration", "global_steps")


def flatten(file: TorchFile, tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """As DCP does: through dicts, and through lists that hold dicts or tensors."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from flatten(file, value, (*path, key if type(key) is int else str(key)))
    elif isinstance(tree, list) and any(isinstance(v, dict) or as_view(v) for v in tree):
        for index, value in enumerate(tree):
            yield from flatten(file, value, (*path, index))
    else:
        yield path, scalar_tensor(tree) or file.tensor(tree) or tree


def twins_in(
    tree: Any, view_of: Callable[[Any], View | None] = as_view, path: Path = ()
) -> dict[Path, Path]:
    """For each tensor that is an earlier one of its dict again: that one's path."""
    first: dict[View, Path] = {}
    twins: dict[Path, Path] = {}
    for key, value in tree.items() if isinstance(tree, dict) else ():
        own = (*path, key if type(key) is int else str(key))
        twins |= twins_in(value, view_of, own)
        if (view := view_of(value)) and view.span and first.setdefault(view, own) != own:
            twins[own] = first[view]
    return twins


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _with_implied_paths(leaves: Leaves) -> Leaves:
    """Where only keys were recorded, an optimizer's names show where the model's begin."""
    if any(len(path) > 1 for path in leaves):
        return leaves
    nested: Leaves = {}
    for (key,), value in leaves.items():
        match = re.fullmatch(r"(.*optim\w*)\.((?:state|param_groups)\..*)", str(key))
        nested[(*match[1].split("."), match[2]) if match else (key,)] = value
    optimizers = find_optimizers(nested)[0].values()
    names = [str(name) for optimizer in optimizers for name in optimizer.states]
    keys = {str(path[0]) for path in nested if len(path) == 1}
    starts = [key.removesuffix(names[0]) for key in keys if names and key.endswith(f".{names[0]}")]
    for start in (start for start in starts if all(start + name in keys for name in names)):
        for key in (key for key in keys if key.startswith(start) and (key,) in nested):
            nested[(*start[:-1].split("."), key.removeprefix(start))] = nested.pop((key,))
    return nested


def _choose_model(leaves: Leaves, origin: str, model_key: str | None) -> Path:
    candidates = {
        path[:-1]: None
        for path, value in leaves.items()
        if (is_wrapped(value) or (isinstance(value, Tensor) and value.numel > 1))
        and not _NOT_MODELS.search(_dotted(path[:-1]))
        and (len(path) > 1 or not _NOT_MODELS.search(str(path[0])) or "." in str(path[0]))
    }
    listed = name_some((_dotted(path) or "." for path in candidates), 20)
    if model_key is not None:
        roots = {path[:length] for path in candidates for length in range(len(path) + 1)}
        if chosen := [root for root in roots if (_dotted(root) or ".") == model_key]:
            return chosen[0]
        raise ShardmillError(f"{origin} has no model under {model_key!r}; it has {listed}")
    if not candidates:
        raise UnsupportedError(f"{origin} holds no weights")
    if len(candidates) > 1:
        raise ShardmillError(
            f"{origin} has tensors under several keys: {listed}; "
            "say which is the model with --model-key"
        )
    return next(iter(candidates))


async def find_ties(state: TrainingState) -> None:
    """A tied weight is saved under each name, and its optimizer state under one.

    A sample finds the twin; all of it is compared when the weight is read.
    """
    trained = defaultdict(list)
    for parameter in state.having("trained"):
        trained[parameter.shape, parameter.weight.dtype].append(parameter)
    loose = [p for p in state.having("frozen") if p.group is None and len(p.shape) > 1 and p.numel]
    kinds = {(p.shape, p.weight.dtype) for p in loose} & trained.keys()
    sampled = [p for kind in kinds for p in trained[kind]]
    sampled += [p for p in loose if (p.shape, p.weight.dtype) in kinds]
    alike: defaultdict[object, list[Parameter]] = defaultdict(list)
    samples = await samples_of([parameter.weight for parameter in sampled])
    for parameter, sample in zip(sampled, samples, strict=True):
        if len(set(sample)) > 8:  # weights that are still constant prove nothing
            alike[parameter.shape, sample].append(parameter)
    for stored, *twins in alike.values():
        if twins and stored.role == "trained" and all(twin.role != "trained" for twin in twins):
            note = (NOT_TIED, name_some(twin.name for twin in twins))
            stored.states[WEIGHT] = stored.weight.equal_to([twin.weight for twin in twins], note)
            state.aliases |= {twin.name: stored.name for twin in twins}
    state.parameters = [p for p in state.parameters if p.name not in state.aliases]


def _words(path: Path) -> set[str]:
    return set(
        re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _dotted(path)).lower())
    )


def _own_optimizers(
    optimizers: dict[Path, SavedOptimizer], model: Path, names: Mapping[str, Any], leaves: Leaves
) -> list[SavedOptimizer]:
    """Beside several models, an optimizer is that model's whose key is most like its own."""
    first = next(iter(names), None)
    twins = [path[:-1] for path in leaves if path[-1] == first and path[:-1] != model]
    # Of models that are alike, one with a plain key is the trained one; the rest average or guide.
    own = _words(model) - _PLAIN_WORDS - {word for twin in twins for word in _words(twin)}
    fitting = {
        root: len(own & _words(root))
        for root, saved in optimizers.items()
        if all(type(name) is int or name in names for name in saved.states)
    }
    best = max(fitting.values(), default=0)
    if twins and not best:
        others = {word for twin in twins for word in _words(twin)} - _words(model) - _PLAIN_WORDS
        fitting = {root: 0 for root in fitting if not own and not others & _words(root)}
    return [optimizers[root] for root in fitting if fitting[root] == best]


async def read_state(
    leaves: Leaves, origin: str, model_key: str | None, twins: Mapping[Path, Path] | None = None
) -> TrainingState:
    optimizers, rest = find_optimizers(_with_implied_paths(leaves))
    notes = {path[-1]: rest.pop(path) for path in list(rest) if path[:-1] == (NOTES,)}
    root = _choose_model(rest, origin, model_key)
    depth, is_whole_tree = len(root), model_key not in (None, ".")
    own = {
        path: value
        for path, value in rest.items()
        if path[:depth] == root and (is_whole_tree or len(path) == depth + 1)
    }
    if wrapped := [_dotted(p) for p, v in own.items() if is_wrapped(v) and "_extra_" not in str(p)]:
        raise UnsupportedError(
            f"{origin} holds {name_some(wrapped)} in a wrapper, as one rank's shard or a quantized "
            "tensor is; save the state dict whole, or with torch.distributed.checkpoint"
        )
    tensors = {_dotted(p[depth:]): value for p, value in own.items() if isinstance(value, Tensor)}
    ties = ((path, stored) for path, stored in (twins or {}).items() if path in own)
    state = weights_only(tensors, {_dotted(a[depth:]): _dotted(b[depth:]) for a, b in ties})
    chosen = list(optimizers.values())
    if chosen := chosen if model_key is None else _own_optimizers(optimizers, root, tensors, rest):
        attach(state, chosen, origin)
        state.is_ordered &= bool(notes.get("is_ordered", True))
        await find_ties(state)
    elif optimizers:
        state.no_optimizer = f"no optimizer in {origin} is clearly that of {model_key}"

    others = {p: v for p, v in rest.items() if p not in own or not isinstance(v, Tensor)}
    values = {p: pickled(v) if isinstance(v, Tensor) else v for p, v in others.items()}
    steps = [as_number(v) for key in _STEP_KEYS for p, v in values.items() if p[-1] == key]
    step = notes.get("step", next(iter([*steps, as_number(state.optimizer_step)])))
    schedulers = [path[:-1] for path in values if path[-1] == "last_epoch"]
    return replace(
        state,
        step=int(step) if type(step) in (int, float) and 0 <= step < 1 << 63 else None,
        samples=notes["samples"] if type(notes.get("samples")) is int else None,
        scheduler={p[-1]: v for p, v in values.items() if [p[:-1]] == schedulers} or None,
        left_out=list(dict.fromkeys(_dotted(path[: max(depth, 1)]) for path in others)),
    )
