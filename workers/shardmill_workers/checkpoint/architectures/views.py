"""How one tensor of another framework is made of Hugging Face's. Each view has its inverse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from shardmill_workers.checkpoint.tensor import Tensor, concatenate

Sizes = Mapping[str, int]
"""A model's dimensions by name, and as 0 or 1 its options."""


class View(Protocol):
    def apply(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]: ...

    def undo(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]: ...


@dataclass(frozen=True)
class Fused:
    """Several tensors as one: group by group, so many rows of the first, of the second, ..."""

    shares: tuple[str, ...]
    groups: str = "one"

    def apply(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        count, rest = sizes[self.groups], tensors[0].shape[1:]
        return [concatenate([t.reshape(count, -1, *rest) for t in tensors], 1).reshape(-1, *rest)]

    def undo(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        count, rest = sizes[self.groups], tensors[0].shape[1:]
        rows = [sizes[share] // count for share in self.shares]
        return [
            part.reshape(-1, *rest) for part in tensors[0].reshape(count, -1, *rest).split(1, rows)
        ]


@dataclass(frozen=True)
class Reordered:
    """The rows, seen as an array with these axes, in another order of the axes."""

    axes: tuple[str, ...]
    order: tuple[int, ...]

    @staticmethod
    def _rows(tensor: Tensor, lengths: Sequence[int], order: Sequence[int]) -> Tensor:
        return tensor.reshape(*lengths, -1).permute(*order, len(order)).reshape(*tensor.shape)

    def apply(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        return [self._rows(t, [sizes[axis] for axis in self.axes], self.order) for t in tensors]

    def undo(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        lengths = [sizes[self.axes[axis]] for axis in self.order]
        back = [self.order.index(axis) for axis in range(len(self.order))]
        return [self._rows(tensor, lengths, back) for tensor in tensors]


class Transposed:
    """Matrices turn; a bias stays as it is."""

    def apply(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        return [tensor.permute(*reversed(range(len(tensor.shape)))) for tensor in tensors]

    undo = apply
