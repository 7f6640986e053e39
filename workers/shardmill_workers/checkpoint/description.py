"""The logical description that every layout yields and every target reads.

Its first level is here: each model-parallel rank's groups. `merging` derives the second.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from shardmill_workers.checkpoint.config import Config
from shardmill_workers.checkpoint.files import TorchFile
from shardmill_workers.checkpoint.tensors import Tensor, as_number
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import BFLOAT16, DType
from shardmill_workers.formats.torch_pickle import Shape

WEIGHT = "fp32"
"""The state that is the weight itself, whatever its type."""
STEP = "step"

Role = Literal["trained", "frozen", "buffer"]
Layout = Literal["flat", "bf16", "elastic", "stage3", "stage0", "universal"]


@dataclass(slots=True)
class Parameter:
    name: str
    states: dict[str, Tensor]
    """The weight and the optimizer's states, all of one shape."""
    scalars: dict[str, Any] = field(default_factory=dict)
    """The states that are one value, such as the step, as they were pickled."""
    role: Role = "trained"
    group: int | None = None
    hints: dict[str, Any] = field(default_factory=dict)
    """What DeepSpeed's universal loader needs in order to slice it."""

    @property
    def weight(self) -> Tensor:
        return self.states[WEIGHT]

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class Group:
    """Parameters of one optimizer group that are partitioned over the same ranks."""

    index: int
    variants: list[list[Parameter]]
    """In declared order: a list for each expert-parallel rank, or one for other parameters."""
    is_expert: bool = False

    @property
    def parameters(self) -> list[Parameter]:
        return self.variants[0]


@dataclass
class Optimizer:
    """One model-parallel rank's optimizer."""

    groups: list[Group]
    settings: list[dict[str, Any]]
    """torch's `param_groups`."""
    extras: dict[str, Any]
    """What else DeepSpeed keeps for it, such as the loss scaler."""
    obstacle: str | None = None
    """Why its states are left out, if they are. The weights are still right."""
    leading: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    """By each rank's file, in stages 1 and 2: a parameter, and the start and length of its part."""
    held: Counter[str] = field(default_factory=Counter)
    padding: Counter[str] = field(default_factory=Counter)
    """By the name of each rank's file: its elements of one state, and those that only fill up."""

    def parameters(self) -> Iterator[Parameter]:
        return (p for group in self.groups for variant in group.variants for p in variant)


@dataclass
class Shard:
    """What one model-parallel rank holds."""

    optimizer: Optimizer
    untrained: list[Parameter]
    aliases: dict[str, str]
    """A tied name, and the name under which the tensor is stored."""
    model_dtypes: dict[str, DType]
    """The types that the model itself computes in, in the order of its state dict."""


@dataclass
class Checkpoint:
    layout: Layout
    stage: int
    dp: int
    tp: int
    pp: int
    config: Config
    shards: list[Shard]
    """By pipeline stage, then tensor-parallel rank. A universal checkpoint has one, merged."""
    model_states: list[TorchFile]
    """One for each model-parallel rank."""
    side_files: list[TorchFile]
    """A pipeline's layers, and experts."""
    files: list[TorchFile]
    """Every file that the description rests on."""
    excludes_frozen: bool = False
    unreadable: str | None = None
    """Why some weights that are not trained were left out, if they were."""
    absent: list[str] = field(default_factory=list)
    """Missing files that DeepSpeed's own loader needs, but the description does without."""
    warnings: list[str] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, Any]:
        tree: dict[str, Any] = self.model_states[0].tree
        return tree

    @property
    def is_pipeline(self) -> bool:
        return self.pp > 1 or not isinstance(self.metadata.get("module"), dict)

    @property
    def is_bf16(self) -> bool:
        is_named = any(file.name.startswith("bf16_") for file in self.files)
        return is_named or self.config.model_dtype == BFLOAT16

    @property
    def ep(self) -> int:
        groups = (group for shard in self.shards for group in shard.optimizer.groups)
        return max((len(group.variants) for group in groups), default=1)

    @property
    def step(self) -> int | None:
        step = self.metadata.get("global_steps")
        return step if type(step) is int else None

    @property
    def optimizer_step(self) -> Any:
        """As it was pickled, or None if the optimizer counts no steps."""
        optimizer = self.shards[0].optimizer
        return next(
            (s for p in optimizer.parameters() if (s := step_of(p, optimizer)) is not None), None
        )

    def require_optimizer_states(self) -> None:
        for shard in self.shards:
            if shard.optimizer.obstacle:
                raise UnsupportedError(
                    f"{shard.optimizer.obstacle}; --format safetensors still exports the weights"
                )


def step_of(parameter: Parameter, optimizer: Optimizer) -> Any:
    """Some optimizers, such as apex's FusedAdam, keep the step in the group."""
    if STEP in parameter.scalars or parameter.group is None:
        return parameter.scalars.get(STEP)
    settings = optimizer.settings
    return settings[parameter.group].get(STEP) if parameter.group < len(settings) else None


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A group's settings without its parameters, with numbers in place of one-element tensors."""
    return {key: as_number(value) for key, value in settings.items() if key != "params"}
