"""A checkpoint as DeepSpeed sees it: each model-parallel rank's groups, and its model states.

It is the training state's native part, from which a reshard is exact.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter
from shardmill_workers.formats.dtypes import BFLOAT16, DType
from shardmill_workers.formats.inert import Ordered
from shardmill_workers.formats.torch_pickle import new_shape

Layout = Literal["flat", "bf16", "elastic", "stage3", "stage0", "weights", "universal"]
"""Of "weights", only the model states are left, which hold no master copies."""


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
    unsupported_reason: str | None = None
    """Why its states are left out, if they are. The weights are still right."""
    leading: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    """By each rank's file, in stages 1 and 2: a parameter, and the start and length of its part."""
    held: Counter[str] = field(default_factory=Counter)
    padding: Counter[str] = field(default_factory=Counter)
    """By the name of each rank's file: its elements of one state, and those that only fill up."""

    def parameters(self) -> Iterator[Parameter]:
        return (p for group in self.groups for variant in group.variants for p in variant)


@dataclass
class ModelSlice:
    """What one model-parallel rank holds."""

    optimizer: Optimizer
    untrained: list[Parameter]
    aliases: dict[str, str]
    """A tied name, and the name under which the tensor is stored."""
    model_dtypes: dict[str, DType]
    """The types that the model itself computes in, in the order of its state dict."""
    saved_names: dict[str, str] = field(default_factory=dict)
    """The keys of its state dict that differ from the names of its parameters, by those names."""


@dataclass
class Checkpoint:
    layout: Layout
    stage: int
    dp: int
    tp: int
    pp: int
    config: Config
    shards: list[ModelSlice]
    """By pipeline stage, then tensor-parallel rank. A universal checkpoint has one, merged."""
    model_states: list[TorchFile]
    """One for each model-parallel rank."""
    side_files: list[TorchFile]
    """A pipeline's layers, and experts."""
    files: list[TorchFile]
    """Every file that the description rests on."""
    excludes_frozen: bool = False
    spare_groups: int = 0
    """Empty ones, since the universal loader skips the parameters of each past those saved."""
    is_unordered: bool = False
    """Whether its groups came from a source that did not settle their parameters' order."""
    next_stage: int | None = None
    """The stage of the run that will load it, if not its own."""
    no_untrained: str | None = None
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
    def is_bare(self) -> bool:
        """Of a universal one: whether its files hold tensors, which only stage 3 loads."""
        weights = (file for file in self.files if file.name == f"{WEIGHT}.pt")
        return not all(isinstance(file.tree, dict) for file in weights)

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

    @property
    def no_optimizer(self) -> str | None:
        return next(filter(None, (s.optimizer.unsupported_reason for s in self.shards)), None)


def step_of(parameter: Parameter, optimizer: Optimizer) -> Any:
    """Some optimizers, such as apex's FusedAdam, keep the step in the group."""
    if STEP in parameter.scalars or parameter.group is None:
        return parameter.scalars.get(STEP)
    settings = optimizer.settings
    return settings[parameter.group].get(STEP) if parameter.group < len(settings) else None


def pickled_shapes(parameters: Iterable[Parameter]) -> Ordered:
    return Ordered((parameter.name, new_shape(parameter.shape)) for parameter in parameters)
