"""Writes a DCP checkpoint a chunk at a time, in torch's own records."""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo


def saved(tensor: torch.Tensor) -> memoryview:
    torch.save(tensor.clone(memory_format=torch.contiguous_format), stream := io.BytesIO())
    return stream.getbuffer()


class ChunkWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._items, self._places = folder, {}, {}
        folder.mkdir(parents=True, exist_ok=True)
        for left_over in folder.glob("*.distcp"):
            left_over.unlink()

    def add(
        self,
        rank: int,
        key: str,
        offsets: Sequence[int],
        sizes: Sequence[int],
        dtype: torch.dtype,
        data: memoryview | int,
    ) -> None:
        """A number in place of the data is the length of a hole."""
        at, properties = torch.Size(offsets), described.TensorProperties(dtype=dtype)
        item = self._items.setdefault(key, described.TensorStorageMetadata(properties, at, []))
        item.size = torch.Size(map(max, item.size, map(sum, zip(at, sizes, strict=True))))
        index = described.MetadataIndex(key, at, len(item.chunks))
        item.chunks.append(described.ChunkStorageMetadata(at, torch.Size([*sizes])))
        with open(self._folder / (name := f"__{rank}_0.distcp"), "ab") as file:
            start = file.tell()
            length = file.truncate(start + data) - start if type(data) is int else file.write(data)
        self._places[index] = _StorageInfo(name, start, length)

    def finish(self, *, is_nested: bool = False) -> None:
        """With `is_nested`, every key lay in a dict named by what it has before its first dot."""
        paths = {key: tuple(key.split(".", 1)) for key in self._items} if is_nested else None
        metadata = described.Metadata(self._items, paths, self._places)
        (self._folder / ".metadata").write_bytes(pickle.dumps(metadata))
