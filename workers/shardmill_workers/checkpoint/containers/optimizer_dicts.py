"""torch's optimizer state dicts: keyed by name, by position, or flattened as torchtitan's are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import Path
from shardmill_workers.checkpoint.containers.positions import UnmatchedError, match_in_order
from shardmill_workers.checkpoint.state import ADAM_STATES, STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import as_number, is_wrapped, pickled
from shardmill_workers.formats.inert import same

_STATES, _GROUPS = "state", "param_groups"
_TELLING_STATES = (*ADAM_STATES, "momentum_buffer")

Key = str | int


@dataclass
class SavedOptimizer:
    states: dict[Key, dict[Path, Any]] = field(default_factory=dict)
    groups: dict[Key, dict[Key, Any]] = field(default_factory=dict)
    """By number; or, where they were flattened, by the name of each parameter."""


class _UnusableError(Exception):
    pass


def _unflattened(path: Path) -> Path:
    kind, _, rest = str(path[-1]).partition(".")
    name, _, key = rest.rpartition(".")
    if len(path) < 2 or kind not in (_STATES, _GROUPS) or not name:
        return path
    return *path[:-1], kind, int(name) if name.isdecimal() else name, key


def find_optimizers(
    leaves: Mapping[Path, Any],
) -> tuple[dict[Path, SavedOptimizer], dict[Path, Any]]:
    """The optimizers by their paths, and all the other leaves."""
    paths = {path: _unflattened(path) for path in leaves}
    optimizers = {
        path[:-3]: SavedOptimizer()
        for path in paths.values()
        if path[-3:-2] == (_GROUPS,) or (path[-3:-2] == (_STATES,) and path[-1] in _TELLING_STATES)
    }
    rest = {}
    for original, path in paths.items():
        value = leaves[original]
        roots = (path[:at] for at in range(len(path) - 2) if path[at] in (_STATES, _GROUPS))
        if (root := next((root for root in roots if root in optimizers), None)) is None:
            rest[original] = value
            continue
        kind, key, *name = path[len(root) :]
        if kind == _STATES:
            optimizers[root].states.setdefault(key, {})[tuple(name)] = value
        elif len(name) == 1:
            value = as_number(pickled(value)) if isinstance(value, Tensor) else value
            optimizers[root].groups.setdefault(key, {})[name[0]] = value
    for saved in optimizers.values():  # DCP turns the keys of a dict into text
        listed = (group.get("params") for group in saved.groups.values())
        members = (key for own in listed if isinstance(own, list | tuple) for key in own)
        numbers: dict[Key, int] = {str(key): key for key in members if type(key) is int}
        saved.states = {numbers.get(key, key): own for key, own in saved.states.items()}
    return optimizers, rest


def _by_position(
    saved: SavedOptimizer, groups: Sequence[Mapping[Key, Any]], state: TrainingState
) -> dict[Key, str]:
    """Only where exactly one assignment fits the order of the names and the states' shapes."""
    members = [list(group["params"]) for group in groups]
    if all(len(g.get("param_names") or ()) == len(m) for g, m in zip(groups, members, strict=True)):
        names = [list(group.get("param_names") or ()) for group in groups]
    else:
        shapes = {p.name: p.shape for p in state.parameters if p.role != "buffer"}

        def fits(group: int, place: int, name: str) -> bool:
            held = saved.states.get(members[group][place], {}).values()
            return all(t.shape in ((), shapes[name]) for t in held if isinstance(t, Tensor))

        try:
            names = match_in_order(list(shapes), [len(own) for own in members], fits)
        except UnmatchedError:
            raise _UnusableError(
                "numbers its parameters, and they cannot be matched to names beyond doubt"
            ) from None
    return {
        number: name
        for pair in zip(members, names, strict=True)
        for number, name in zip(*pair, strict=True)
    }


def _groups(saved: SavedOptimizer) -> tuple[list[dict[Key, Any]], bool]:
    """Each with its "params", and whether those are in the optimizer's order."""
    if not saved.groups:
        return [{"params": list(saved.states)}], False
    if all(type(key) is int for key in saved.groups):
        return [saved.groups[key] for key in sorted(saved.groups)], True
    groups: list[dict[Key, Any]] = []
    for name, settings in saved.groups.items():
        alike = [g for g in groups if same(g | {"params": 0}, settings | {"params": 0})]
        if not alike:
            groups.append(settings | {"params": []})
        (alike or groups)[-1]["params"].append(name)
    return groups, False


def _with_states(parameter: Parameter, saved: Mapping[Path, Any], group: int) -> Parameter:
    found = replace(parameter, states=dict(parameter.states), scalars={}, group=group)
    for (state, *deeper), value in saved.items():
        what = f"has a state {state!r:.80} of {parameter.name} that"
        if deeper or is_wrapped(value) or not str(state).isidentifier() or state == WEIGHT:
            raise _UnusableError(f"{what} wraps its tensors, as a quantized one does")
        if not isinstance(value, Tensor):
            found.scalars[str(state)] = value
        elif value.shape == parameter.shape and state != STEP:
            found.states[str(state)] = value
        elif value.numel == 1:
            found.scalars[str(state)] = pickled(value)
        else:
            raise _UnusableError(f"{what} is not one value for each element (flat, or factored)")
    return found


def _attach(state: TrainingState, optimizers: Sequence[SavedOptimizer]) -> None:
    known = {parameter.name: parameter for parameter in state.parameters}
    listed: dict[str, Parameter] = {}
    settings: list[dict[str, Any]] = []
    is_ordered = True
    for saved in optimizers:
        groups, has_order = _groups(saved)
        is_ordered &= has_order and len(optimizers) == 1
        is_numbered = any(type(key) is int for group in groups for key in group["params"])
        names = _by_position(saved, groups, state) if is_numbered else {}
        if stray := saved.states.keys() - {key for group in groups for key in group["params"]}:
            raise _UnusableError(f"has a state of {next(iter(stray))!r:.200}, which no group lists")
        for group in groups:
            own = {str(k): v for k, v in group.items() if k not in ("params", "param_names")}
            for key in group["params"]:
                name = state.aliases.get(name := names.get(key, key), name)
                if name not in known or name in listed:
                    raise _UnusableError(f"lists {name!r:.200} twice, or the model lacks it")
                listed[name] = _with_states(known[name], saved.states.get(key, {}), len(settings))
                if STEP in own and len(listed[name].states) > 1:  # as apex's FusedAdam keeps it
                    listed[name].scalars.setdefault(STEP, own[STEP])
            settings.append(own)
    has_states = any(saved.states for saved in optimizers)
    for parameter in listed.values():
        is_trained = len(parameter.states) > 1 or parameter.scalars or not has_states
        parameter.role = "trained" if is_trained else "frozen"
    ranks = {name: rank for rank, name in enumerate(listed)}
    by_group = sorted(
        (name for name in known if name in listed), key=lambda n: listed[n].group or 0
    )
    # FSDP1's flat parameters list their members unit by unit, which the next run will not.
    is_models_order = by_group == list(listed)
    order = known if is_models_order else sorted(known, key=lambda n: ranks.get(n, len(ranks)))
    state.parameters = [
        listed.get(n) or replace(known[n], role="buffer" if known[n].role == "buffer" else "frozen")
        for n in order
    ]
    state.groups, state.is_ordered = settings, is_ordered and is_models_order


def attach(state: TrainingState, optimizers: Sequence[SavedOptimizer], origin: str) -> None:
    """Give a state of weights its optimizer, or the reason why it has none."""
    try:
        _attach(state, optimizers)
    except _UnusableError as error:
        state.no_optimizer = f"the optimizer in {origin} {error}"
