"""Reads a model folder, an adapter, `HuggingFaceStorageWriter`'s shards, or one file."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from shardmill_workers.checkpoint.containers.folder import (
    TRAINER_STATE,
    Folder,
    MissingFilesError,
    blame_file,
    read_json,
)
from shardmill_workers.checkpoint.containers.named_weights import weights_only
from shardmill_workers.checkpoint.containers.safetensors_file import read_safetensors
from shardmill_workers.checkpoint.containers.state_dicts import (
    flatten,
    read_state,
    twins_in,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import (
    ADAPTER_STEM,
    OF_A_RANK,
    PREFERRED,
)
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.requests import MOST_RANKS
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.checkpoint.tensor import Tensor, assemble
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.torch_pickle import Shape, as_shape
from shardmill_workers.storage import FileInfo

_OFFSETS_KEY = "DCP_SHARDING_INFO"
_NORM = re.compile(r"[Nn]orm|(^|\.)ln_")
_TRAINERS_OPTIMIZER = ("optimizer.pt", "optimizer.bin")


class _Weights(NamedTuple):
    tensors: dict[str, Tensor]
    aliases: dict[str, str]
    signature: str


async def _read_file(file: FileInfo, reader: Reader) -> _Weights:
    if file.location.endswith(".safetensors"):
        tensors, metadata = await read_safetensors(file, reader)
        aliases = {n: s for n, s in metadata.items() if isinstance(s, str) and s in tensors}
        return _Weights(tensors, {n: s for n, s in aliases.items() if n not in tensors}, repr(file))
    opened = await reader.open(file)
    with blame_file(file.location, "a file of weights is"):
        tensors = {str(name): opened.required_tensor(value) for name, value in opened.tree.items()}
        twins = {str(name): str(stored) for (name,), (stored,) in twins_in(opened.tree).items()}
    return _Weights(tensors, twins, opened.signature)


async def _read_indexed(
    folder: Folder, index: FileInfo, reader: Reader
) -> tuple[list[str], list[_Weights]]:
    with blame_file(index.location):
        homes = dict((await read_json(index))["weight_map"])
        names = sorted(set(homes.values()))
    # One at a time, so that the files are numbered alike in every run.
    shards = {
        n: await _read_file(f, reader) for n, f in zip(names, folder.require(names), strict=True)
    }
    held = {(name, home) for home, shard in shards.items() for name in shard.tensors}
    if wrong := sorted(held ^ homes.items()):
        raise DamagedFileError(
            f"{index.location} and {wrong[0][1]} disagree on whether that file holds "
            f"{wrong[0][0]}: they are not from one save"
        )
    return names, list(shards.values())


async def _read_ranks(folder: Folder, names: list[str], reader: Reader) -> _Weights:
    """No whole shape is recorded, so only the tensors' fit can show that a file is missing."""
    pieces: defaultdict[str, dict[Shape, Tensor]] = defaultdict(dict)
    numbers = {int(name.split("-")[1]) for name in names}
    if missing := sorted(set(range(1, min(max(numbers), MOST_RANKS))) - numbers):
        raise MissingFilesError(folder.location, [f"shard-{number:05}-*" for number in missing])
    for file in folder.require(names):
        tensors, metadata = await read_safetensors(file, reader)
        with blame_file(file.location):
            places = json.loads(metadata[_OFFSETS_KEY])
            for name, tensor in tensors.items():
                pieces[name].setdefault(as_shape(places[name]["saved_offsets"]), tensor)
    whole = {}
    for name, placed in pieces.items():
        with blame_file(f"{folder.location}, whose shards of {name} may not all be there,"):
            ends = [map(sum, zip(at, t.shape, strict=True)) for at, t in placed.items() if t.numel]
            shape = (
                tuple(map(max, zip(*ends, strict=True)))
                if ends
                else next(iter(placed.values())).shape
            )
            whole[name] = assemble(shape, list(placed.items()))
    _require_last_rank(folder, whole, max(numbers))
    return _Weights(whole, {}, repr([folder.files[name] for name in names]))


def _require_last_rank(folder: Folder, tensors: dict[str, Tensor], last: int) -> None:
    """Without it, every tensor has too few rows: a norm is then narrower than what feeds it."""
    norms = {t.shape[0] for name, t in tensors.items() if len(t.shape) == 1 and _NORM.search(name)}
    widths = {length for tensor in tensors.values() for length in tensor.shape[1:]}
    if norms and widths and norms.isdisjoint(widths):
        remark = f"shard-{last + 1:05}-* (the norms fit no matrix without it)"
        raise MissingFilesError(folder.location, [remark])


async def _read_chosen(file: FileInfo, reader: Reader, wanted: Wanted) -> TrainingState:
    if file.location.endswith(".safetensors"):
        tensors, aliases, signature = await _read_file(file, reader)
        return replace(weights_only(tensors, aliases), signature=[signature])
    opened = await reader.open(file, scalars=True)
    with blame_file(file.location):
        leaves, twins = dict(flatten(opened, opened.tree)), twins_in(opened.tree)
        state = await read_state(leaves, file.location, wanted.model_key, twins)
    return replace(state, signature=[opened.signature])


async def _read_folder(folder: Folder, reader: Reader) -> tuple[list[str], list[_Weights]]:
    for name in PREFERRED:
        if name in folder.files:
            return [name], [await _read_file(folder.files[name], reader)]
        if index := folder.files.get(f"{name}.index.json"):
            names, shards = await _read_indexed(folder, index, reader)
            return [f"{name}.index.json", *names], shards
    if names := sorted(filter(OF_A_RANK.fullmatch, folder.files)):
        return names, [await _read_ranks(folder, names, reader)]
    raise MissingFilesError(folder.location, ["the index of its numbered files of weights"])


async def read_weights(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
    if folder.chosen:
        own, state = list(folder.files), await _read_chosen(folder.chosen, reader, wanted)
    else:
        own, parts = await _read_folder(folder, reader)
        state = weights_only(
            {name: tensor for part in parts for name, tensor in part.tensors.items()},
            {name: stored for part in parts for name, stored in part.aliases.items()},
        )
        state.signature = [part.signature for part in parts]
        if optimizer := next(filter(None, map(folder.files.get, _TRAINERS_OPTIMIZER)), None):
            state.no_optimizer = (
                f"{optimizer.location} numbers its parameters, and the weights' files do not keep "
                "their order, so the two cannot be matched"
            )
        if file := folder.files.get(TRAINER_STATE):
            step = (await read_json(file)).get("global_step")
            state.step = step if type(step) is int else None
    state.is_adapter = state.excludes_frozen = own[0].startswith(ADAPTER_STEM)
    layout = "adapter" if state.is_adapter else "file" if folder.chosen else "folder"
    return Source(folder, state, folder.location, own, {"layout": layout})
