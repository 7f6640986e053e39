"""A checkpoint of any framework as a mapping of whole torch tensors, read on demand."""

import struct
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from shardmill._blocking import run_blocking
from shardmill._jobs import Location, make_request
from shardmill_workers import storage
from shardmill_workers.checkpoint.architectures.megatron_names import by_layer
from shardmill_workers.checkpoint.containers.folder import MissingFilesError
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import read_user_patterns
from shardmill_workers.checkpoint.frameworks.interface import Wanted
from shardmill_workers.checkpoint.jobs.sources import (
    Opened,
    find_source,
    read_found,
    refuse_unchosen_engine,
)
from shardmill_workers.checkpoint.jobs.tags import Found
from shardmill_workers.checkpoint.requests import CheckpointRequest
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, plain_settings
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.findings import explain_note
from shardmill_workers.checkpoint.tensor.pickled import scalar_tensor
from shardmill_workers.errors import StorageError, UnsupportedError
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.in_memory import MemoryReader

if TYPE_CHECKING:
    import torch

_NUMBER_TYPES = {int: ("int64", "<q"), float: ("float64", "<d"), bool: ("bool", "?")}


class Tensors(Mapping[str, "torch.Tensor"]):
    """Each look-up reads that tensor anew, into memory of its own on the CPU."""

    def __init__(self, tensors: Mapping[str, Tensor], reader: MemoryReader) -> None:
        self._tensors, self._reader = tensors, reader

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def dtype(self, name: str) -> "torch.dtype":
        import torch

        wanted = self._tensors[name].dtype.name
        if not isinstance(dtype := getattr(torch, wanted, None), torch.dtype):
            raise UnsupportedError(f"{name} is {wanted}, which needs a newer torch")
        return dtype

    def __getitem__(self, name: str) -> "torch.Tensor":
        import torch

        stored = self._tensors[name]
        tensor = torch.empty(stored.shape, dtype=self.dtype(name), device="cpu")
        if stored.numel:
            target = tensor.view(-1).view(torch.uint8).numpy().data
            if notes := run_blocking(self._reader.fill(target, stored.content)):
                raise UnsupportedError("\n".join(explain_note(why, [of]) for why, of in notes))
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # Mapping's own would read tensors.
    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Tensors: {', '.join(self)}>"


def _optimizer_tensors(parameter: Parameter) -> dict[str, Tensor]:
    tensors = {name: tensor for name, tensor in parameter.states.items() if name != WEIGHT}
    for name, value in parameter.scalars.items():
        if type(value) in _NUMBER_TYPES:
            dtype, code = _NUMBER_TYPES[type(value)]
            tensors[name] = Tensor(DTYPES[dtype], (), Constant(struct.pack(code, value)))
        elif tensor := scalar_tensor(value):
            tensors[name] = tensor
    return tensors


class _Opener:
    def __init__(self, found: Found, patterns: Any, model_key: str | None, strict: bool) -> None:
        self._found, self._patterns, self._model_key = found, patterns, model_key
        self._strict = strict

    def open(self, *, optimizer: bool) -> tuple[Opened, MemoryReader]:
        wanted = Wanted(optimizer=optimizer, model_key=self._model_key, tp_patterns=self._patterns)
        opened = run_blocking(read_found(self._found, wanted))
        if reason := opened.source.state.no_tensors:
            raise UnsupportedError(reason)
        if opened.framework.name == "megatron":  # it stacks all the layers in one tensor
            opened.source.state.parameters = by_layer(opened.source.state).parameters
        traits = storage.traits(self._found.folder.location)
        return opened, MemoryReader(opened.reader.sources, traits, completes_entries=self._strict)


class Checkpoint(Tensors):
    """The weights and buffers by their names. A weight is the master copy, if there is one."""

    def __init__(self, opener: _Opener, trainable_only: bool, without_masters: bool) -> None:
        opened, reader = opener.open(optimizer=False)
        state = opened.source.state
        if state.no_untrained and not trainable_only:
            raise UnsupportedError(state.no_untrained)
        if opened.source.facts["layout"] == "weights" and not without_masters:
            why = "the fp32 weights were in them; without_masters=True gives the model's own"
            raise MissingFilesError(opened.source.folder.location, state.absent, why)
        kept = state.having("trained") if trainable_only else state.parameters
        weights = {parameter.name: parameter.weight for parameter in kept}
        self.aliases = {name: stored for name, stored in state.aliases.items() if stored in weights}
        """Each tied name, with the name under which its tensor is stored."""
        super().__init__(weights | {n: weights[to] for n, to in self.aliases.items()}, reader)
        self.location, self.framework = opened.source.folder.title, opened.framework.name
        self.step = state.step
        self._opener, self._files, self._warnings = opener, opened.reader.opened, opened.warnings

    @cached_property
    def _with_optimizer(self) -> tuple[Opened, MemoryReader]:
        """Opened late, so that the weights need none of the optimizer's files."""
        opened, reader = self._opener.open(optimizer=True)
        if reason := opened.source.state.no_optimizer:
            raise UnsupportedError(reason)
        known = {file.location: file for file in self._files}
        for file in opened.reader.opened:
            if known.get(file.location, file) != file:
                raise StorageError(f"{file.location} has changed; open the checkpoint again")
        for warning in opened.warnings:
            if warning not in self._warnings:
                warnings.warn(warning, stacklevel=4)
        return opened, reader

    @cached_property
    def optimizer(self) -> Mapping[str, Tensors]:
        """Each parameter's states, such as `exp_avg` and `step`. Empty if none were saved."""
        opened, reader = self._with_optimizer
        held = {p.name: _optimizer_tensors(p) for p in opened.source.state.parameters}
        return MappingProxyType({name: Tensors(own, reader) for name, own in held.items() if own})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizer's settings, with the names of each group's parameters under `params`."""
        state = self._with_optimizer[0].source.state
        return [
            plain_settings(group) | {"params": [p.name for p in state.parameters if p.group == i]}
            for i, group in enumerate(state.groups)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """No file is open between reads."""

    def __repr__(self) -> str:
        return f"<Checkpoint {self.location}: {self.framework}, {len(self):,} tensors>"


async def _find(request: CheckpointRequest) -> Found:
    found = await find_source(request)
    await refuse_unchosen_engine(request, found.folder)
    return found


def open_checkpoint(
    source: Location,
    *,
    tag: str | None = None,
    model_key: str | None = None,
    tp_patterns: Location | None = None,
    trainable_only: bool = False,
    without_masters: bool = False,
    strict_crc: bool = True,
) -> Checkpoint:
    """Read a checkpoint's metadata, from any framework and store.

    One CRC may cover many tensors, so the first read of one reads the others too. Without
    `strict_crc`, it is checked only once all of them have been asked for.
    """
    fields = {"source": source, "tag": tag, "model_key": model_key, "tp_patterns": tp_patterns}
    request = make_request(CheckpointRequest, fields)
    storage.forget_stores()
    patterns = run_blocking(read_user_patterns(request.tp_patterns))
    opener = _Opener(run_blocking(_find(request)), patterns, request.model_key, strict_crc)
    checkpoint = Checkpoint(opener, trainable_only, without_masters)
    for warning in checkpoint._warnings:
        warnings.warn(warning, stacklevel=2)
    return checkpoint
