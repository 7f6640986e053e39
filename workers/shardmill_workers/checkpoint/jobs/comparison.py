"""States as flat tables of values, and what reading two of them side by side checks."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import under_every_name
from shardmill_workers.checkpoint.frameworks.interface import Copy
from shardmill_workers.checkpoint.state import (
    STEP,
    WEIGHT,
    Parameter,
    TrainingState,
    plain_settings,
)
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.formats.inert import same
from shardmill_workers.transfer.computed import DIFFERENT, Compared, Measured, Scanned
from shardmill_workers.transfer.content import Content

STALE_COPY = "stale copy"
_OPTIONAL_SETTING = re.compile(
    r"param_groups/\d+/(foreach|fused|capturable|differentiable|bias_correction)\b"
)
"""Those that only some implementations of one optimizer keep."""
Values = dict[str, Any]


def values_of(state: TrainingState, suffix: str = "") -> Values:
    values: Values = {}
    for parameter in state.parameters:
        for name, value in (parameter.states | parameter.scalars).items():
            label = parameter.role if name == WEIGHT and parameter.role != "trained" else name
            values[f"{parameter.name}/{label}{suffix}"] = as_number(value)
    for index, group in enumerate(state.groups):
        settings = plain_settings(group).items()  # each parameter has the step
        values |= {f"param_groups/{index}/{k}{suffix}": v for k, v in settings if k != STEP}
    return values


def _scanned(name: str, tensor: Tensor) -> Content:
    return Scanned(tensor.content, tensor.dtype, name) if tensor.dtype.is_float else tensor.content


@dataclass
class Reading:
    tolerance: tuple[float, float] = (0, 0)
    contents: list[Content] = field(default_factory=list)
    different: dict[str, str] = field(default_factory=dict)
    """What the metadata already shows, by name."""
    warnings: list[str] = field(default_factory=list)

    def scan(self, values: Mapping[str, Any]) -> None:
        self.contents += [_scanned(n, v) for n, v in values.items() if isinstance(v, Tensor)]

    def check_copies(self, copies: Iterable[Copy]) -> None:
        for name, tensor, master in copies:
            content = _scanned(name, tensor)
            if master is not None:
                content = Compared(
                    [content, master.cast(tensor.dtype, name).content], (STALE_COPY, name)
                )
            self.contents.append(content)

    def compare(self, expected: Values, found: Values) -> None:
        for name in filterfalse(_OPTIONAL_SETTING.match, sorted(expected.keys() ^ found.keys())):
            self.different[name] = "is missing" if name in expected else "is not in the source"
        for name, own in ((name, own) for name, own in expected.items() if name in found):
            if isinstance(own, Tensor) and isinstance(found[name], Tensor):
                self._compare_tensors(name, own, found[name])
            elif isinstance(own, Tensor) or not same(own, found[name]):
                self.different[name] = f"is {found[name]!r:.60} instead of {own!r:.60}"

    def _compare_tensors(
        self, name: str, own: Tensor, other: Tensor, may_round: bool = False
    ) -> None:
        """With `may_round`, a narrower type is right if it holds the value, rounded."""
        own = own.holding(_scanned(name, own))
        if own.dtype != other.dtype and own.dtype.is_float and other.dtype.is_float:
            if (
                may_round != (own.dtype.size < other.dtype.size)
                or own.dtype.size == other.dtype.size
            ):
                own = own.cast(other.dtype, name)
            else:
                other = other.cast(own.dtype, name)
        pair = [own.content, other.content]
        if (own.shape, own.dtype) != (other.shape, other.dtype):
            self.contents.append(own.content)
            self.different[name] = (
                f"is {other.dtype.name} {list(other.shape)} instead of "
                f"{own.dtype.name} {list(own.shape)}"
            )
        elif own.dtype.is_float:
            self.contents.append(Measured(pair, own.dtype, name, self.tolerance))
        else:
            self.contents.append(Compared(pair, (DIFFERENT, name)))

    def compare_states(self, expected: TrainingState, found: TrainingState) -> None:
        """The optimizers only if both have one. Any one name of a tied tensor will do."""
        with_optimizer = expected.has_optimizer and found.has_optimizer
        own, other = under_every_name(expected), under_every_name(found)
        self.different |= {name: "is not in the source" for name in other if name not in own}
        paired = {
            (own[name].name, other[name].name): name for name in reversed(own) if name in other
        }
        seen = {stored for stored, _ in paired}
        self.different |= {p.name: "is missing" for p in expected.parameters if p.name not in seen}
        for name in reversed(paired.values()):
            mine, theirs = own[name], other[name]
            label = (
                f"{name}/{WEIGHT if mine.role == 'trained' else mine.role}"
                if with_optimizer
                else name
            )
            narrower = expected if mine.weight.dtype.size < theirs.weight.dtype.size else found
            self._compare_tensors(label, mine.weight, theirs.weight, not narrower.has_optimizer)
            if with_optimizer and name not in (*expected.aliases, *found.aliases):
                self.compare(*(_optimizer_values(name, p) for p in (mine, theirs)))
                self._compare_settings(expected, mine.group, found, theirs.group)
        if with_optimizer and None not in (expected.step, found.step):
            self.compare({"global_steps": expected.step}, {"global_steps": found.step})

    def _compare_settings(
        self, expected: TrainingState, own: int | None, found: TrainingState, other: int | None
    ) -> None:
        """Frameworks keep different ones, and choose their own kernels."""
        if own is not None and other is not None:
            mine, theirs = plain_settings(expected.groups[own]), plain_settings(found.groups[other])
            shared = mine.keys() & theirs.keys() - {STEP, "foreach", "fused", "capturable"}
            self.compare(
                *({f"param_groups/{own}/{k}": side[k] for k in shared} for side in (mine, theirs))
            )


def _optimizer_values(name: str, parameter: Parameter) -> Values:
    held = (parameter.states | parameter.scalars).items()
    return {f"{name}/{state}": as_number(value) for state, value in held if state != WEIGHT}
