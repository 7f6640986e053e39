"""A family of models: its tensors as `save_pretrained` names them, and other frameworks' rules.

Patterns hold {layer}, {expert}, and {kind} for "weight" or "bias". Where Hugging Face's name has
an {expert} and the other has none, the other stacks the experts.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, NamedTuple

from shardmill_workers.checkpoint.architectures.views import Sizes, View
from shardmill_workers.checkpoint.tensor import Tensor, stack
from shardmill_workers.formats.torch_pickle import Shape

Convention = Literal["live", "megatron", "titan"]
"""The names of a transformers model in memory, of Megatron's layers, or of torchtitan's."""


class Module(NamedTuple):
    name: str
    shape: tuple[str, ...]
    """Of its weight, by the names of sizes."""
    bias: str | None = None
    """The option that gives it one."""
    only_if: str = "one"
    """The option without which the model, or a layer of it, has no such module."""
    bias_axis: int = 0


class Rule(NamedTuple):
    name: str
    modules: tuple[Module, ...]
    views: tuple[View, ...] = ()


def rule(name: str, *parts: Module | View) -> Rule:
    modules = tuple(part for part in parts if isinstance(part, Module))
    return Rule(name, modules, tuple(part for part in parts if not isinstance(part, Module)))


Block = Mapping[Convention, Sequence[Rule]]
"""Every module has a rule for Megatron. One without a rule for "live" keeps its name."""


class Pairing(NamedTuple):
    """One tensor of another framework, and those of Hugging Face that it is made of."""

    name: str
    parts: list[list[str]]
    """A list for each expert, or one."""
    is_stacked: bool
    views: tuple[View, ...]

    def joined(self, tensors: Mapping[str, Tensor], sizes: Sizes) -> Tensor:
        wholes = []
        for names in self.parts:
            own = [tensors[name] for name in names]
            for view in self.views:
                own = view.apply(own, sizes)
            wholes += own
        return stack(wholes) if self.is_stacked else wholes[0]

    def split(self, whole: Tensor, sizes: Sizes) -> dict[str, Tensor]:
        if self.is_stacked and whole.shape[:1] != (len(self.parts),):
            raise ValueError(f"it is not a stack of {len(self.parts)} experts")
        found: dict[str, Tensor] = {}
        for index, names in enumerate(self.parts):
            own = [whole.select(0, index) if self.is_stacked else whole]
            for view in reversed(self.views):
                own = view.undo(own, sizes)
            found.update(zip(names, own, strict=True))
        return found


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    blocks: Sequence[Block]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for fields that a config leaves out, or the family lacks."""

    def extended(
        self, model_type: str, class_name: str, blocks: Sequence[Block] = (), **defaults: Any
    ) -> "Architecture":
        own: list[Block] = [
            {k: rules for k, rules in b.items() if k != "titan"} for b in (*self.blocks, *blocks)
        ]
        return Architecture(model_type, class_name, own, {**self.defaults, **defaults})

    def _rules(self, convention: Convention) -> list[Rule]:
        return [rule for block in self.blocks for rule in block.get(convention, ())]

    def _places(
        self, rule: Rule, sizes: Sizes, sparse: Collection[int]
    ) -> Iterator[dict[str, Any]]:
        first = rule.modules[0]
        for layer in range(sizes["layers"]) if "{layer}" in first.name else [0]:
            own = {"sparse": layer in sparse, "dense": layer not in sparse}
            if all(own.get(option, sizes.get(option)) for option in first.only_if.split()):
                for kind in ("weight", "bias")[: 1 + bool(first.bias and sizes[first.bias])]:
                    yield {"layer": layer, "kind": kind}

    def pairings(
        self, convention: Convention, sizes: Sizes, sparse: Collection[int]
    ) -> list[Pairing]:
        """`sparse` are the layers that have experts."""
        found = []
        for rule in self._rules(convention):
            is_stacked = "{expert}" in rule.modules[0].name
            for place in self._places(rule, sizes, sparse):
                parts = [
                    [module.name.format(**place, expert=expert) for module in rule.modules]
                    for expert in range(sizes["experts"] if is_stacked else 1)
                ]
                found.append(Pairing(rule.name.format(**place), parts, is_stacked, rule.views))
        return found

    def shapes(self, sizes: Sizes, sparse: Collection[int]) -> dict[str, Shape]:
        """Every tensor that `save_pretrained` writes."""
        shapes = {}
        for rule in self._rules("megatron"):
            for place, module in product(self._places(rule, sizes, sparse), rule.modules):
                axes = (
                    module.shape if place["kind"] == "weight" else [module.shape[module.bias_axis]]
                )
                for expert in range(sizes["experts"] if "{expert}" in module.name else 1):
                    name = module.name.format(**place, expert=expert)
                    shapes[name] = tuple(sizes[axis] for axis in axes)
        return shapes
