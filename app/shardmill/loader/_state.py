"""The loader's state: a position, and enough of the settings to know that it still applies."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.loader._errors import SettingsError
from shardmill.loader._mixture import Mixture
from shardmill.loader._order import MixedSource
from shardmill.loader._shuffle import digest
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.small_files import VersionedJson
from shardmill_workers.sizes import KIB

STATE = VersionedJson("shardmill-loader", version=1, most_bytes=64 * KIB)

# With more, a state would pass 4 KB. It then knows the sources only as a whole.
_MOST_LISTED = 64
_NAMED = 3
_FIELDS = {
    **dict.fromkeys(("step", "samples", "seed", "seq_len", "tokens", "datasets"), int),
    **dict.fromkeys(("data", "mix", "curriculum"), str),
    **dict.fromkeys(("sources", "weights", "offsets"), list),
    "shuffle": bool,
}

_log = logging.getLogger("shardmill.loader")


@dataclass(frozen=True)
class Position:
    step: int
    samples: int
    offsets: tuple[int, ...]
    """For each source: what it has given, less its part of `samples` in the present mix."""


class States:
    """Writes and reads the states of one loader."""

    def __init__(
        self, sources: Sequence[MixedSource], seed: int, seq_len: int, shuffle: bool
    ) -> None:
        self._sources = sources
        self._listed = sources if len(sources) <= _MOST_LISTED else []
        self.start = Position(0, 0, (0,) * len(sources))
        ranked = [(s.identity, s.ranking.identity) for s in sources if s.ranking]
        self._weights = [source.weight for source in sources] if len(sources) > 1 else [1]
        self._settings = {
            "seed": seed,
            "seq_len": seq_len,
            "shuffle": shuffle,
            "datasets": len(sources),
            "tokens": sum(source.dataset.tokens for source in sources),
            "data": digest([source.identity for source in sources]),
            "mix": digest(self._weights),
            "curriculum": digest(ranked) if ranked else "",
        }

    def dump(self, position: Position) -> dict[str, Any]:
        """Flat, and with the same keys always: DCP loads only the keys that a new loader has."""
        return STATE.stamp(
            {
                "step": position.step,
                "samples": position.samples,
                **self._settings,
                "sources": [_entry(source) for source in self._listed],
                "weights": self._weights[: len(self._listed)],
                "offsets": list(position.offsets[: len(self._listed)]),
            }
        )

    def load(self, given: object, where: str, allow_changes: bool) -> Position:
        state = check_state(given, where)
        differences = "; ".join(self.differences(state))
        if differences and not allow_changes:
            raise SettingsError(
                f"{where} is from other data or settings: {differences}. Restore them, or pass "
                "allow_changes=True to go on with the new ones"
            )
        if differences:
            _log.warning("Going on from %s with other data or settings: %s", where, differences)
        return Position(state["step"], state["samples"], self._offsets(state))

    def differences(self, state: dict[str, Any]) -> list[str]:
        now = self._settings
        found = [
            f"{name} was {state[name]} and is {now[name]}"
            for name in ("seed", "seq_len", "shuffle")
            if state[name] != now[name]
        ]
        if state["data"] != now["data"]:
            known = {entry.partition("+")[0] for entry in state["sources"]}
            new = [s.dataset.location for s in self._sources if known and s.identity not in known]
            found.append(
                f"the data was {_describe(state)} and is {_describe(now)}"
                + (f", with other content in {', '.join(new[:_NAMED])}" if new else "")
            )
        elif state["mix"] != now["mix"] and not found:
            before = (
                f" were {_shares(state['weights'])} and" if state["weights"] else " differ, and"
            )
            found.append(f"the weights{before} are {_shares(self._weights)}")
        if state["curriculum"] != now["curriculum"]:
            how = (
                "added"
                if not state["curriculum"]
                else "changed"
                if now["curriculum"]
                else "removed"
            )
            found.append(f"the curriculum was {how}")
        return found

    def _offsets(self, state: dict[str, Any]) -> tuple[int, ...]:
        """A source whose own order is as it was goes on in it; any other starts an epoch."""
        if not self._listed:
            return self.start.offsets
        given: dict[str, int] = {}
        same_order = all(
            state[key] == self._settings[key] for key in ("seed", "seq_len", "shuffle")
        )
        if same_order and state["sources"]:
            given = dict(zip(state["sources"], _given(state), strict=True))
        counts = Mixture(self._weights).counts(state["samples"]).tolist()
        return tuple(
            given.get(_entry(s), 0) - n for s, n in zip(self._sources, counts, strict=True)
        )


def check_state(given: object, where: str) -> dict[str, Any]:
    state = STATE.check(given, where)
    for name, kind in _FIELDS.items():
        value = state.get(name)
        if type(value) is not kind or (kind is int and name != "seed" and not _fits(value)):
            raise DamagedFileError(f"{where} is damaged: its {name} is {value!r:.60}")
    sources, weights, offsets = state["sources"], state["weights"], state["offsets"]
    listed = state["datasets"] if state["datasets"] <= _MOST_LISTED else 0
    if not (
        len(sources) == len(weights) == len(offsets) == listed
        and all(isinstance(entry, str) for entry in sources)
        and all(_fits(weight) and weight for weight in weights)
        and all(type(offset) is int for offset in offsets)
        and all(map(_fits, _given(state) if sources else []))
    ):
        raise DamagedFileError(f"{where} is damaged: its sources, weights and offsets do not agree")
    return state


def _fits(value: Any) -> bool:
    """Leaves room to count on in 64 bits."""
    return type(value) is int and 0 <= value < 1 << 62


def _given(state: dict[str, Any]) -> list[int]:
    counts = Mixture(state["weights"]).counts(state["samples"]).tolist()
    return [count + offset for count, offset in zip(counts, state["offsets"], strict=True)]


def _entry(source: MixedSource) -> str:
    return source.identity + (f"+{source.ranking.identity[:8]}" if source.ranking else "")


def _describe(state: dict[str, Any]) -> str:
    datasets = "1 dataset" if state["datasets"] == 1 else f"{state['datasets']:,} datasets"
    return f"{state['tokens']:,} tokens in {datasets} (fingerprint {state['data']})"


def _shares(weights: Sequence[int]) -> str:
    total, shown = sum(weights), weights[: 3 * _NAMED]
    return ", ".join(f"{weight / total:.6g}" for weight in shown) + ", ..." * (shown != weights)
