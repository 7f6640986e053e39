"""Reads exported weights and DCP checkpoints back, whoever wrote them."""

import io
import json
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.files import FILES_AT_ONCE, Reader, interpreting
from shardmill_workers.checkpoint.folder import MissingFilesError, TagFolder
from shardmill_workers.checkpoint.tensors import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats import pickle_reader, safetensors
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.transfer.content import Slice


async def _read_small(file: FileInfo, offset: int, length: int) -> bytes:
    if length > pickle_reader.MOST_BYTES or offset + length > file.size:
        raise ValueError("it is cut short, or its header is damaged")
    return bytes(await storage.read(file, offset, length))


async def _read_safetensors(file: FileInfo, reader: Reader) -> dict[str, Tensor]:
    (length,) = safetensors.LENGTH.unpack(await _read_small(file, 0, safetensors.LENGTH.size))
    start, whole = safetensors.LENGTH.size + length, reader.whole_file(file)
    header = await _read_small(file, safetensors.LENGTH.size, length)
    return {
        name: Tensor(placed.dtype, placed.shape, Slice(whole, start + placed.offset, placed.size))
        for name, placed in safetensors.parse_header(header, file.size - start).items()
    }


async def _read_weight_file(file: FileInfo, reader: Reader) -> dict[str, Tensor]:
    with interpreting(file.location, "its format wants it"):
        if file.location.endswith(".safetensors"):
            return await _read_safetensors(file, reader)
        opened = await reader.open(file)
        return {name: opened.required_tensor(value) for name, value in opened.tree.items()}


def _require_files(folder: TagFolder, names: list[str]) -> list[FileInfo]:
    present = {locations.name(file.location): file for file in folder.listing.files}
    if missing := [name for name in names if name not in present]:
        raise MissingFilesError(folder.location, missing, "convert again")
    return [present[name] for name in names]


async def read_weights(folder: TagFolder, name: str, reader: Reader) -> dict[str, Tensor] | None:
    """`name` is that of a single file. None if neither it nor an index for it is there."""
    if single := folder.file(name):
        return await _read_weight_file(single, reader)
    if not (index := folder.file(f"{name}.index.json")):
        return None
    with interpreting(index.location, "its format wants it"):
        homes = json.loads(await _read_small(index, 0, index.size))["weight_map"]
        names = sorted(set(homes.values()))
        files = _require_files(folder, names)
    shards = {
        name: await _read_weight_file(f, reader) for name, f in zip(names, files, strict=True)
    }
    return {name: shards[home][name] for name, home in homes.items() if name in shards[home]}


async def read_dcp(folder: TagFolder, metadata: FileInfo, reader: Reader) -> dict[str, Any]:
    """By flat key: tensors, and other values as they were pickled."""
    with interpreting(metadata.location, "torch writes it"):
        data = io.BytesIO(await _read_small(metadata, 0, metadata.size))
        stored = pickle_reader.read_pickle(data, metadata.location).attributes["storage_data"]
        places = {index.attributes["fqn"]: place.attributes for index, place in stored.items()}
        names = sorted({place["relative_path"] for place in places.values()})
        files = dict(zip(names, _require_files(folder, names), strict=True))
    if len(places) != len(stored):
        raise UnsupportedError(f"{folder.location} has sharded tensors, which verify cannot read")

    async def read(place: dict[str, Any]) -> Any:
        file = files[place["relative_path"]]
        with interpreting(file.location, "torch writes it"):
            if place["offset"] + place["length"] > file.size:
                raise ValueError("it is cut short")
            opened = await reader.open(file, span=(place["offset"], place["length"]), scalars=True)
            return opened.tensor(opened.tree) or opened.tree

    return dict(zip(places, await map_bounded(read, places.values(), FILES_AT_ONCE), strict=True))
