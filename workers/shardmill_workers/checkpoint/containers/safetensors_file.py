"""Safetensors files. They have no checksums."""

from collections.abc import Mapping
from typing import NamedTuple

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader, explain_foreign
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.formats.safetensors import (
    LENGTH,
    MOST_HEADER_BYTES,
    parse_header,
    write_header,
)
from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer.content import Constant, Stored
from shardmill_workers.transfer.outputs import Segment

_START_BYTES = 64


class Safetensors(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


async def read_safetensors(file: FileInfo, reader: Reader) -> Safetensors:
    whole = reader.whole_file(file).entry
    with blame_file(file.location, "safetensors files are"):
        if file.size < LENGTH.size:
            raise EOFError
        start = bytes(await storage.read(file, 0, min(file.size, _START_BYTES)))
        if (length := LENGTH.unpack_from(start)[0]) > MOST_HEADER_BYTES:
            raise explain_foreign(file.location, start, "safetensors")
        if (data := LENGTH.size + length) > file.size:
            raise EOFError
        header = bytes(await storage.read(file, LENGTH.size, length))
        placed, metadata = parse_header(header, file.size - data)
    tensors = {
        name: Tensor(dtype, shape, Stored(whole, data + offset, size))
        for name, (dtype, shape, offset, size) in placed.items()
    }
    return Safetensors(tensors, metadata)


def safetensors_file(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Segment]:
    # Widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.size)
    header = write_header(((name, t.dtype, t.shape) for name, t in ordered), metadata)
    return [Constant(header), *(tensor.content for _, tensor in ordered)]
