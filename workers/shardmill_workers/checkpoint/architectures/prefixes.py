"""Takes what wrappers add off the names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from shardmill_workers.checkpoint.state import Parameter, TrainingState
from shardmill_workers.errors import ShardmillError, UnsupportedError, name_some

_INNER_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\."
)
_OUTER_WRAPPERS = ("module.", "_forward_module.", "pretrained_model.")
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")
_MOST_DEPTH = 8
_MOST_HEAD_MATRICES = 4


def names_in(state: TrainingState) -> list[str]:
    return [*(parameter.name for parameter in state.parameters), *state.aliases]


def under_every_name(state: TrainingState) -> dict[str, Parameter]:
    held = {parameter.name: parameter for parameter in state.parameters}
    return held | {name: held[to] for name, to in state.aliases.items() if to in held}


def strip_prefix(names: Collection[str], prefix: str | None) -> dict[str, str]:
    """Map each name to its new one. Names without the prefix stay as they are."""
    if not prefix:
        return {name: name for name in names}
    prefix = given_prefix(names, prefix)
    stripped = {name: name.removeprefix(prefix) for name in names}
    if len(set(stripped.values()) - {""}) != len(stripped):
        raise ShardmillError(f"without {prefix!r} (--strip-prefix), names would clash or be empty")
    return stripped


def given_prefix(names: Collection[str], prefix: str) -> str:
    """That of `--strip-prefix`, whose last dot may be left out."""
    if any(name.startswith(f"{prefix}.") for name in names):
        prefix += "."
    if not any(name.startswith(prefix) for name in names):
        raise ShardmillError(
            f"no name starts with {prefix!r} (--strip-prefix); they are {name_some(names, 3)}"
        )
    return prefix


def without_prefix(state: TrainingState, prefix: str | None) -> TrainingState:
    return state.renamed(strip_prefix(names_in(state), prefix)) if prefix else state


def plain_name(name: str) -> str:
    """Without what compiling, activation checkpointing and FSDP put anywhere in a name."""
    return _INNER_WRAPPERS.sub("", name)


def unwrapped(state: TrainingState) -> TrainingState:
    names = {name: plain_name(name) for name in names_in(state)}
    if all(name == plain for name, plain in names.items()):
        return state
    counts = Counter(names[parameter.name] for parameter in state.parameters)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UnsupportedError(
            f"the checkpoint holds {name_some(twice)} both with and without a wrapper; "
            "choose one model with --strip-prefix"
        )
    state = state.renamed(names)
    return replace(state, aliases={n: to for n, to in state.aliases.items() if n not in counts})


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))][:_MOST_DEPTH]


def usual_prefix(names: Iterable[str]) -> str:
    """What DDP and a value head's wrapper put before all the names of a model."""
    own, prefix = [name for name in names if not _VALUE_HEAD.search(name)], ""
    while own and (
        found := [w for w in _OUTER_WRAPPERS if all(name.startswith(prefix + w) for name in own)]
    ):
        prefix += found[0]
    return prefix


def find_prefix(names: Collection[str], known: Collection[str]) -> str:
    """The one that leaves most of the names that the model is known to have."""
    counts = Counter(p for name in names for p in _prefixes(name) if name[len(p) :] in known)
    return max(counts, key=lambda p: (counts[p], -len(p))) if counts else usual_prefix(names)


def several_models(prefixes: Iterable[str]) -> UnsupportedError:
    listed = name_some(dict.fromkeys(prefix or "(no prefix)" for prefix in prefixes))
    return UnsupportedError(
        f"the checkpoint holds more than one model, under {listed}; "
        "say which to export with --strip-prefix"
    )


def _only(state: TrainingState, names: dict[str, str]) -> TrainingState:
    """A tensor that is stored under a name that goes moves to a tied name that stays."""
    moved = {to: n for n, to in reversed(state.aliases.items()) if n in names and to not in names}
    swapped = replace(
        state,
        parameters=[replace(p, name=moved.get(p.name, p.name)) for p in state.parameters],
        aliases={n: moved.get(to, to) for n, to in state.aliases.items() if moved.get(to) != n},
    )
    return swapped.renamed(names)


def split_off(
    state: TrainingState, prefix: str, *, is_chosen: bool
) -> tuple[TrainingState, TrainingState]:
    """The model under a prefix, and the heads beside it.

    Another whole model stops the job, unless the user chose; it is then said to be left out.
    """
    names = names_in(state)
    inside = {
        name: name.removeprefix(prefix)
        for name in names
        if name.startswith(prefix) and not _VALUE_HEAD.match(name.removeprefix(prefix))
    }
    if not prefix and len(inside) == len(names):
        return state, TrainingState([])
    model, own = _only(state, inside), set(inside.values())
    shared = {to for name, to in state.aliases.items() if name in inside}
    rest = [p for p in state.parameters if p.name not in inside and p.name not in shared]
    matrices = [p.name for p in rest if len(p.shape) > 1 and not _VALUE_HEAD.search(p.name)]
    twins = [name for name in matrices if any(name[len(p) :] in own for p in _prefixes(name))]
    if twins or len(matrices) > _MOST_HEAD_MATRICES:
        others = list(dict.fromkeys(_branch(name, prefix) for name in matrices))
        if not is_chosen:
            raise several_models([prefix, *others])
        model.left_out = [*model.left_out, *(f"{other}*" for other in others)]
        rest = [p for p in rest if _branch(p.name, prefix) not in others]
    return model, TrainingState(rest)


def _branch(name: str, prefix: str) -> str:
    """The shortest start of a name that tells it from the prefix."""
    return next((start for start in _prefixes(name) if not prefix.startswith(start)), name)


def are_value_heads(names: Iterable[str]) -> bool:
    return all(map(_VALUE_HEAD.search, names))
