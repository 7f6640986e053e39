"""The training state that every framework reads into and writes from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.torch_pickle import Shape

WEIGHT = "fp32"
"""The state that is the weight itself, whatever its type: the master copy, if there is one."""
STEP = "step"
ADAM_STATES = ("exp_avg", "exp_avg_sq")

Role = Literal["trained", "frozen", "buffer"]
Naming = Literal["own", "megatron", "titan"]
"""Whose names and layouts the tensors have. "own" is the model's own, live or as saved."""


@dataclass(slots=True)
class Parameter:
    name: str
    states: dict[str, Tensor]
    """The weight and the optimizer's states, all of one shape."""
    scalars: dict[str, Any] = field(default_factory=dict)
    """The states that are one value, such as the step, as they were pickled."""
    role: Role = "trained"
    group: int | None = None
    """An optimizer may list a parameter that it never trains."""
    hints: dict[str, Any] = field(default_factory=dict)
    """How a tensor-parallel loader is to cut it."""
    model_dtype: DType | None = None
    """The type that the model computed in, if not the weight's."""

    @property
    def weight(self) -> Tensor:
        return self.states[WEIGHT]

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def viewed(self, view: Callable[[Tensor], Tensor], name: str | None = None) -> "Parameter":
        """With every state moved as the weight is."""
        states = {state: view(tensor) for state, tensor in self.states.items()}
        return replace(self, name=name or self.name, states=states, hints={})


@dataclass
class TrainingState:
    parameters: list[Parameter]
    """Whole tensors: trained, frozen and buffers."""
    aliases: dict[str, str] = field(default_factory=dict)
    """A tied name, and the name under which the tensor is stored."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    """The optimizer's settings, as torch's `param_groups`. Empty if none was saved."""
    decouples_decay: bool | None = None
    """Whether the optimizer is AdamW rather than Adam, if the run's config says so."""
    step: int | None = None
    samples: int | None = None
    scheduler: Any = None
    """The state dict of a torch scheduler, as it was pickled."""
    config: dict[str, Any] | None = None
    """The model's Hugging Face config, if it is known."""
    arguments: dict[str, Any] | None = None
    """Megatron's settings, which describe the model in place of a config."""
    naming: Naming = "own"
    is_ordered: bool = False
    """Whether each group's parameters come in the order of both the optimizer and the model."""
    excludes_frozen: bool = False
    is_adapter: bool = False
    """Whether the names are those of PEFT's adapter file."""
    no_optimizer: str | None = None
    """Why the optimizer's states, which were saved, are left out. The weights are still right."""
    no_groups: str | None = None
    """Why only its own framework knows which parameter has which group's settings."""
    no_untrained: str | None = None
    """Why some weights that are not trained are missing or wrong."""
    no_tensors: str | None = None
    """Why only its own framework can use it: `parameters` are then one rank's slices."""
    native: Any = None
    """What only the framework that wrote it reads. Dropped by whatever changes the tensors."""
    signature: list[str] = field(default_factory=list)
    """Changes with the data; where there are CRCs, with nothing else."""
    left_out: list[str] = field(default_factory=list)
    """What else the checkpoint holds, which only its own framework's formats carry."""
    absent: list[str] = field(default_factory=list)
    """Missing files that its own framework needs, but this state does without."""
    warnings: list[str] = field(default_factory=list)

    def having(self, role: Role) -> Iterator[Parameter]:
        return (parameter for parameter in self.parameters if parameter.role == role)

    def named(self, role: Role) -> list[str]:
        return [parameter.name for parameter in self.having(role)]

    @property
    def has_optimizer(self) -> bool:
        return bool(self.groups) and not self.no_optimizer

    @property
    def optimizer_step(self) -> Any:
        """As it was pickled, or None if the optimizer counts no steps."""
        return next((p.scalars[STEP] for p in self.parameters if STEP in p.scalars), None)

    def is_decoupled(self, settings: dict[str, Any]) -> bool | None:
        """Of an Adam's group. Older torch saves Adam and AdamW alike, which gives None."""
        for key in ("decoupled_weight_decay", "adam_w_mode", "adamw_mode"):
            if key in settings:
                return bool(settings[key])
        # The Adams of DeepSpeed and Megatron, which lack `maximize`, decouple unless told not to.
        is_default = self.decouples_decay is None and "maximize" not in settings
        return True if is_default else self.decouples_decay

    def require_optimizer_states(self) -> None:
        if self.no_optimizer:
            raise UnsupportedError(
                f"{self.no_optimizer}; --format safetensors still exports the weights"
            )

    def renamed(self, names: dict[str, str]) -> "TrainingState":
        """`names` has every parameter and alias that is to stay."""
        kept = [replace(p, name=names[p.name]) for p in self.parameters if p.name in names]
        ties = self.aliases.items()
        aliases = {names[a]: names[stored] for a, stored in ties if a in names and stored in names}
        return replace(self, parameters=kept, aliases=aliases, native=None)


def plain_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A group's settings without its parameters, with numbers in place of one-element tensors."""
    return {key: as_number(value) for key, value in settings.items() if key != "params"}
