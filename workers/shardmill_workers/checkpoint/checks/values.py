"""Checkpoints as flat tables of values, and what reading two of them side by side checks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.checkpoint.description import (
    STEP,
    WEIGHT,
    Checkpoint,
    Parameter,
    plain_settings,
)
from shardmill_workers.checkpoint.layouts.module import read_module
from shardmill_workers.checkpoint.merging import Model, shard_parameters
from shardmill_workers.checkpoint.tensors import Tensor, as_number
from shardmill_workers.formats.inert import same
from shardmill_workers.transfer.computed import Compared, Scanned
from shardmill_workers.transfer.content import Content

DIFFERENT, STALE_COPY = "different", "stale copy"
COPY = "copy"
"""Of a layer or an expert, in whose file buffers and weights look alike."""
Values = dict[str, Any]


def _parameter_values(parameters: Iterable[Parameter], suffix: str) -> Iterator[tuple[str, Any]]:
    for parameter in parameters:
        for state, value in (parameter.states | parameter.scalars).items():
            label = parameter.role if state == WEIGHT and parameter.role != "trained" else state
            yield f"{parameter.name}/{label}{suffix}", as_number(value)


def _setting_values(groups: list[dict[str, Any]], suffix: str) -> Iterator[tuple[str, Any]]:
    for index, group in enumerate(groups):
        for key, value in plain_settings(group).items():
            if key != STEP:  # each parameter has it
                yield f"param_groups/{index}/{key}{suffix}", value


def merged_values(checkpoint: Checkpoint, model: Model) -> Values:
    return {
        "global_steps": checkpoint.step,
        **dict(_parameter_values(model.parameters, "")),
        **dict(_setting_values(model.settings, "")),
    }


def shard_values(checkpoint: Checkpoint) -> Values:
    """Each model-parallel rank's own, which needs no patterns."""
    values: Values = {"global_steps": checkpoint.step}
    for mp, shard in enumerate(checkpoint.shards):
        suffix = f" (mp_rank_{mp:02d})" if len(checkpoint.shards) > 1 else ""
        values.update(_parameter_values(shard_parameters(checkpoint, mp), suffix))
        values.update(_setting_values(shard.optimizer.settings, suffix))
    return values


def scanned(name: str, tensor: Tensor) -> Content:
    return Scanned(tensor.content, tensor.dtype, name) if tensor.dtype.is_float else tensor.content


@dataclass
class Reading:
    contents: list[Content] = field(default_factory=list)
    different: dict[str, str] = field(default_factory=dict)
    """What the metadata already shows, by name."""

    warnings: list[str] = field(default_factory=list)

    def check_model_copies(self, checkpoint: Checkpoint) -> None:
        """The 16-bit weights that stages 1 and 2 keep beside the master ones."""
        if checkpoint.layout in ("stage0", "universal"):
            return
        for file, shard in zip(checkpoint.model_states, checkpoint.shards, strict=True):
            held = read_module(file).tensors
            for master in shard.optimizer.parameters():
                if (copy := held.get(master.name)) and copy.shape == master.shape and copy.numel:
                    name = f"{master.name} (in {file.location})"
                    pair = [scanned(name, copy), master.weight.cast(copy.dtype, name).content]
                    self.contents.append(Compared(pair, (STALE_COPY, name)))
        for file in checkpoint.side_files:
            tensors = {key: file.tensor(value) for key, value in file.tree.items()}
            self.scan({f"{key}/{COPY} (in {file.location})": t for key, t in tensors.items()})

    def scan(self, values: Mapping[str, Any]) -> None:
        self.contents += [scanned(n, v) for n, v in values.items() if isinstance(v, Tensor)]

    def compare(
        self,
        expected: Values,
        found: Values,
        *,
        optional: Collection[str] = (),
        may_round: bool = False,
    ) -> None:
        """With `may_round`, a narrower type is right if it holds the value, rounded."""
        self.different |= {name: "is not in the source" for name in found if name not in expected}
        for name, own in expected.items():
            other = found.get(name)
            if name not in found:
                self.different |= {} if name in optional else {name: "is missing"}
            elif isinstance(own, Tensor) and isinstance(other, Tensor):
                self._compare_tensors(name, own, other, may_round)
            elif isinstance(own, Tensor) or isinstance(other, Tensor) or not same(own, other):
                self.different[name] = f"is {other!r:.60} instead of {own!r:.60}"

    def _compare_tensors(self, name: str, own: Tensor, other: Tensor, may_round: bool) -> None:
        own = own._replace(content=scanned(name, own))
        if own.dtype != other.dtype and own.dtype.is_float and other.dtype.is_float:
            if may_round or own.dtype.size < other.dtype.size:
                own = own.cast(other.dtype, name)
            else:
                other = other.cast(own.dtype, name)
        if (own.shape, own.dtype) == (other.shape, other.dtype):
            self.contents.append(Compared([own.content, other.content], (DIFFERENT, name)))
        else:
            self.contents.append(own.content)
            self.different[name] = (
                f"is {other.dtype.name} {list(other.shape)} instead of "
                f"{own.dtype.name} {list(own.shape)}"
            )
