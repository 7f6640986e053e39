"""Takes a wrapper's prefix off the names."""

from collections.abc import Collection

from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import ShardmillError, name_some


def strip_prefix(names: Collection[str], prefix: str | None) -> dict[str, str]:
    """Map each name to its new one. Names without the prefix stay as they are."""
    if not prefix:
        return {name: name for name in names}
    if any(name.startswith(f"{prefix}.") for name in names):
        prefix += "."
    if not any(name.startswith(prefix) for name in names):
        raise ShardmillError(
            f"no name starts with {prefix!r} (--strip-prefix); they are {name_some(names, 3)}"
        )
    stripped = {name: name.removeprefix(prefix) for name in names}
    if len(set(stripped.values()) - {""}) != len(stripped):
        raise ShardmillError(f"without {prefix!r} (--strip-prefix), names would clash or be empty")
    return stripped


def without_prefix(state: TrainingState, prefix: str | None) -> TrainingState:
    names = [*(parameter.name for parameter in state.parameters), *state.aliases]
    return state.renamed(strip_prefix(names, prefix)) if prefix else state
