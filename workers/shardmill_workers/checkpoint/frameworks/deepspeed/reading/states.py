"""Discovers an optimizer's states from what each rank saved, whatever the optimizer is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import MIXED, require_agreement
from shardmill_workers.checkpoint.state import ADAM_STATES, STEP, WEIGHT
from shardmill_workers.checkpoint.tensor import Tensor, zeros
from shardmill_workers.checkpoint.tensor.pickled import as_number, is_wrapped
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.formats.inert import same
from shardmill_workers.formats.torch_pickle import Shape, as_shape


@dataclass
class Partitions:
    """One group's states, as its ranks hold them."""

    files: Sequence[TorchFile]
    tensors: dict[str, list[Tensor]]
    scalars: dict[str, Any] = field(default_factory=dict)
    unsupported_reason: str | None = None

    def require_sizes(self, state: str, fits: Callable[[int, int], bool], group: str) -> None:
        """`fits(rank, numel)`. A state that fits on no rank is not one value for each element."""
        tensors = self.tensors[state]
        wrong = [rank for rank, tensor in enumerate(tensors) if not fits(rank, tensor.numel)]
        if len(wrong) == len(tensors) and state not in (WEIGHT, *ADAM_STATES):
            del self.tensors[state]
            self.unsupported_reason = (
                f"the optimizer state {state!r} in {self.files[0].location} is not one value for "
                "each element (it may be quantized or factored), which is not supported"
            )
        elif wrong:
            raise DamagedFileError(
                f"{self.files[wrong[0]].location}: the size of {state} in {group} "
                f"({tensors[wrong[0]].numel:,} elements) does not fit the parameter shapes in the "
                f"model states: {MIXED}"
            )


def group_shapes(model_states: TorchFile) -> list[dict[str, Shape]]:
    """The names and shapes of each group (in stage 3, sub-group), in the order of its data."""
    with blame_file(model_states.location):
        saved = model_states.tree["param_shapes"]
        groups = [{str(name): as_shape(shape) for name, shape in g.items()} for g in saved]
        if len({name for group in groups for name in group}) != sum(map(len, groups)):
            raise ValueError("a parameter is in two groups")
    return groups


def is_scalar(file: TorchFile, state: str, value: Any) -> bool:
    tensor = file.tensor(value)
    return tensor is None or not tensor.shape or (state == STEP and tensor.numel == 1)


def read_partitions(
    files: Sequence[TorchFile],
    read: Callable[[TorchFile], tuple[Any, dict[str, Any]]],
    may_be_empty: Callable[[int], bool] = lambda _: False,
) -> Partitions:
    """`read` finds a file's weights and its optimizer's states."""
    weights, states = [], []
    for file in files:
        with blame_file(file.location):
            weight, state = read(file)
            weights.append(file.required_tensor(weight))
            states.append(dict(state))
    found = Partitions(files, {WEIGHT: weights})
    holders = {
        id(f): s
        for rank, (f, s) in enumerate(zip(files, states, strict=True))
        if s or not may_be_empty(rank)
    }
    holding = [file for file in files if id(file) in holders] or files[:1]
    first = holders.get(id(holding[0]), {})
    require_agreement(holding, "the optimizer's states", lambda f: sorted(holders.get(id(f), {})))
    for name, value in first.items():
        if not isinstance(name, str) or not name.isidentifier() or name == WEIGHT:
            found.unsupported_reason = (
                f"{files[0].location} has an optimizer state named {name!r:.80}"
            )
        elif is_wrapped(value):
            found.unsupported_reason = (
                f"the optimizer state {name!r} in {files[0].location} wraps its tensors, as a "
                "quantized one does, so it cannot be cut by element"
            )
        elif not is_scalar(holding[0], name, value):
            found.tensors[name] = _state_tensors(files, states, name)
        elif name == STEP:
            require_agreement(holding, STEP, lambda file: as_number(holders[id(file)][STEP]))
            found.scalars[name] = value
        elif all(same(as_number(value), as_number(state[name])) for state in holders.values()):
            found.scalars[name] = value
        else:
            found.unsupported_reason = (
                f"the optimizer state {name!r} in {files[0].location} differs from rank to rank, "
                "so it cannot be carried over"
            )
    for name, tensors in found.tensors.items():
        dtypes = {id(f): t.dtype.name for f, t in zip(files, tensors, strict=True)}
        require_agreement(holding, f"the type of {name}", lambda file: dtypes[id(file)])  # noqa: B023
    return found


def _state_tensors(
    files: Sequence[TorchFile], states: list[dict[str, Any]], name: str
) -> list[Tensor]:
    tensors = []
    for file, state in zip(files, states, strict=True):
        with blame_file(file.location):
            tensors.append(file.required_tensor(state[name]) if state else zeros(FLOAT32, (0,)))
    return tensors
