"""Repeats on lazy tensors what code does to meta tensors. Importing this imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardmill_workers.checkpoint.state import STEP, Parameter
from shardmill_workers.checkpoint.tensor import Tensor, concatenate
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.torch_pickle import Shape

_RESHAPES = frozenset(
    ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "alias", "detach")
)


def _kind(parameter: Parameter) -> object:
    dtypes = {state: tensor.dtype for state, tensor in parameter.states.items()}
    return dtypes, parameter.role, as_number(parameter.scalars.get(STEP))


def _joined(members: Sequence[Parameter], axis: int, is_stack: bool) -> Parameter:
    first = members[0]
    if odd := next((member for member in members if _kind(member) != _kind(first)), None):
        raise UnsupportedError(
            f"{first.name} and {odd.name} become one tensor, but differ in their types, their "
            "steps, or in being trained"
        )

    def piece(tensor: Tensor) -> Tensor:
        return tensor.reshape(*tensor.shape[:axis], 1, *tensor.shape[axis:]) if is_stack else tensor

    states = {s: concatenate([piece(m.states[s]) for m in members], axis) for s in first.states}
    return replace(first, states=states, hints={})


def _view(operation: str, arguments: Sequence[Any], made: Any) -> Callable[[Tensor], Tensor] | None:
    """Slices and splits are read off the offset of what they made."""
    whole, shape = arguments[0], tuple(made.shape)
    if operation in _RESHAPES:
        return lambda tensor: tensor.reshape(*shape)
    order = list(range(whole.ndim))
    if operation in ("transpose", "t", "permute"):
        if operation == "permute":
            order = [order[axis] for axis in arguments[1]]
        else:
            one, other = arguments[1:] or (0, -1)
            order[one], order[other] = order[other], order[one]
        return lambda tensor: tensor.permute(*order)
    place = {"slice": 1, "select": 1, "unbind": 1, "split": 2, "split_with_sizes": 2}.get(operation)
    if place is None or (operation == "slice" and list(arguments[4:]) not in ([], [1])):
        return None
    axis = order[arguments[place] if len(arguments) > place else 0]
    start = (made.storage_offset() - whole.storage_offset()) // max(whole.stride(axis), 1)
    length = shape[axis] if len(shape) == whole.ndim else 1
    return lambda tensor: tensor.narrow(axis, start, length).reshape(*shape)


class Replay(TorchDispatchMode):
    """Follows splits, joins and transposes. What any other operation makes has no value."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Each meta tensor is held, so that its id stays its own.
        self._known: dict[int, tuple[Any, Parameter]] = {}
        self._refused: set[str] = set()

    def stand_in(self, parameter: Parameter) -> Any:
        shape: Shape = parameter.shape
        meta = torch.empty(shape, device="meta")
        self._known[id(meta)] = meta, parameter
        return meta

    def value_of(self, name: str, meta: Any) -> Parameter:
        if id(meta) not in self._known:
            raise UnsupportedError(
                f"transformers computes {name} with {', '.join(sorted(self._refused))}, which is "
                "not supported; --format safetensors gives the tensors under their own names"
            )
        return replace(self._known[id(meta)][1], name=name)

    def _follow(self, operation: str, arguments: Sequence[Any], made: Any) -> Parameter | None:
        is_join = operation in ("cat", "stack")
        inputs = [
            self._known.get(id(meta)) for meta in (arguments[0] if is_join else arguments[:1])
        ]
        members = [known[1] for known in inputs if known]
        if not members or len(members) != len(inputs):
            return None
        if is_join:
            axis = (arguments[1] if arguments[1:] else 0) % made.ndim
            return _joined(members, axis, operation == "stack")
        view = _view(operation, arguments, made) if isinstance(made, torch.Tensor) else None
        return members[0].viewed(view) if view else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, operation = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func._schema.is_mutable:  # it may have changed any tensor through a view
            self._known.clear()
        for made in result if isinstance(result, list | tuple) else [result]:
            if (value := self._follow(operation, args, made)) is None:
                self._refused.add(operation)
            else:
                self._known[id(made)] = made, value
        return result
