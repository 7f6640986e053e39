"""A script that turns DCP's `.metadata` pickles into plain tables.

They can list millions of chunks, which only Python's C unpickler reads fast enough. A crafted
pickle can crash that or exhaust its memory, so this runs as a process of its own, within limits.
Every class that a pickle names is replaced by an inert one. It imports only the standard library.

Standard input: a line with the pickles' sizes, and then each.
Standard output: the marshalled table.
Standard error: the number of each pickle as it is begun, and then what is wrong with it.
"""

from __future__ import annotations

import gc
import io
import marshal
import math
import resource
import sys
from _pickle import Unpickler
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

TYPE_CHECKING = False  # every conversion waits for this script, so it imports little
if TYPE_CHECKING:
    from typing import Any

CUT_SHORT = "cut short"
LEAST_SLIMMED_BYTES = 4 << 20
"""A smaller pickle is read as it is, in some 20 times its size."""
_BLOCK_BYTES = 1 << 17
_MOST_DIMENSIONS = 64
_NONE, _POP, _STOP, _LONG_BINPUT, _MEMOIZE = b"N", b"0", b".", b"r", b"\x94"
_PLACES = b"\x8c\x0cstorage_data" + _MEMOIZE


def _fetched(data: bytes) -> list[int]:
    """All the entries of its memo that a pickle uses, and a few that it only seems to."""
    import re

    long_binget, found = re.compile(rb"j(?=(...[\0-\x1f]))", re.DOTALL), set()
    for at in range(0, len(data), _BLOCK_BYTES):
        found.update(long_binget.findall(data, at, at + _BLOCK_BYTES + 4))
    return sorted({*range(256), *(int.from_bytes(index, "little") for index in found)})


def _between_memos(data: bytes) -> Iterator[list[bytes]]:
    """Cut a pickle at each MEMOIZE, and drop those and its frames."""
    import pickletools
    import re

    counted = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(256))
    usual = rb"[()}\]NRabestu\x81\x85-\x89]++|[hK].|[jJ]....|M..|[\x8a\x8c](?:%b)" % counted
    pattern, stream = re.compile(rb"((?:%b)*+)\x94|.+" % usual, re.DOTALL), io.BytesIO(data)
    while True:
        # The last match is the rest, from a rare opcode or the block's end. The 0 ensures one.
        start, rare = stream.tell(), []
        pieces = pattern.findall(data[start : start + _BLOCK_BYTES] + b"\0")[:-1]
        stream.seek(start + sum(map(len, pieces)) + len(pieces))
        for opcode, _, at in pickletools.genops(stream):
            if opcode.name == "MEMOIZE":
                break
            if opcode.name != "FRAME":
                rare.append(data[at : stream.tell()])
        yield [*pieces, b"".join(rare)]
        if opcode.name == "STOP":
            return


def slimmed(data: bytes) -> io.BytesIO:
    """The same pickle, with a memo that keeps only what is used again.

    `pickletools.optimize` does that too, but in Python and with an object for each opcode.
    """
    fetched, stream, count, last = _fetched(data), io.BytesIO(), 0, 0
    stream.seek(7)
    for pieces in _between_memos(data):
        own = slice(bisect_left(fetched, count), bisect_left(fetched, count + len(pieces)))
        for last in fetched[own]:
            pieces[last - count] += _LONG_BINPUT + last.to_bytes(4, "little")
        stream.write(b"".join(pieces))
        count += len(pieces)
    # The memo is an array that grows to twice an index that it lacks, so have it grow once.
    growth = _LONG_BINPUT + (last // 2 + 1).to_bytes(4, "little")
    stream.seek(0)
    stream.write(_NONE + growth + _POP)
    stream.seek(0)
    return stream


class _Record:
    """Gets its attributes from the unpickler itself, which is what makes it fast."""

    offset: Any = None
    planner_data: Any = None
    shardmill: Any = None
    storage_meta: Any = None
    transform_descriptors: Any = None


class _Tensor:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shape, properties = tuple(array("q", state["size"])), state["properties"].state
        self.dtype = properties["dtype" if isinstance(properties, dict) else 0].__name__
        self.boxes, self.count, axes = array("q"), 0, len(self.shape)
        self.is_even = axes <= _MOST_DIMENSIONS
        for chunk in state["chunks"]:
            self.is_even &= len(chunk.offsets) == len(chunk.sizes) == axes
            if 0 not in chunk.sizes:
                self.boxes.extend(chunk.offsets + chunk.sizes)
                self.count += 1


class _Places:
    """In place of `storage_data`, so that none of its records outlives its arrival."""

    def __init__(self) -> None:
        self.files: dict[str, int] = {}
        self._rows: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))

    def __setitem__(self, index: Any, info: Any) -> None:
        if info.transform_descriptors:
            raise ValueError(f"its chunks are packed with {list(info.transform_descriptors)}")
        file, at = self.files.setdefault(info.relative_path, len(self.files)), index.offset or ()
        self._rows[index.fqn].extend((len(at), *at, file, info.offset, info.length))

    def take(self, key: str) -> dict[tuple[int, ...], tuple[int, ...]]:
        """By each chunk's offsets: its file, start and length."""
        numbers, places, at = tuple(self._rows.pop(key, ())), {}, 0
        while at < len(numbers):
            end = at + 1 + numbers[at]
            places[numbers[at + 1 : end]], at = numbers[end : end + 3], end + 3
        return places


class _Anything:
    state: Any = None

    def __init__(self, *_arguments: object, **_keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, _key: object, _value: object) -> None:
        pass

    def extend(self, _items: object) -> None:
        pass

    append = extend


_STAND_INS: dict[str, type] = {
    **dict.fromkeys(("Metadata", "StorageMeta", "BytesStorageMetadata"), _Record),
    **dict.fromkeys(("ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"), _Record),
    "TensorStorageMetadata": _Tensor,
    "Places": _Places,
}


class _Unpickler(Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module.startswith("torch.distributed.") and name in _STAND_INS:
            return _STAND_INS[name]
        return type(name, (_Anything,), {})


def _load_last(pickles: list[bytes]) -> Any:
    """It leaves the list, so that its memory is free as soon as can be."""
    if len(pickles[-1]) < LEAST_SLIMMED_BYTES or pickles[-1][:2] not in (b"\x80\4", b"\x80\5"):
        return _Unpickler(io.BytesIO(pickles.pop())).load()
    data = pickles.pop().replace(_PLACES + b"}", _PLACES + b"ctorch.distributed.\nPlaces\n)R", 1)
    if not data.endswith(_STOP):
        raise EOFError
    stream = slimmed(data)
    del data
    return _Unpickler(stream).load()


class _Table:
    def __init__(self) -> None:
        self._names: list[str] = []
        """Of the files."""
        self._items: dict[str, tuple[Any, ...]] = {}
        """Each one's path, type and shape, and every chunk's offsets, sizes and place."""
        self._has_ids = True
        self._notes: dict[str, int] = {}

    def add(self, metadata: Any) -> None:
        if not isinstance(places := metadata.storage_data, _Places):
            places = _Places()
            for index, info in metadata.storage_data.items():
                places[index] = info
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        self._has_ids &= bool(getattr(metadata.storage_meta, "save_id", None))
        self._notes |= {str(key): int(note) for key, note in (metadata.shardmill or {}).items()}
        described = metadata.state_dict_metadata
        for key in {**{key: None for key in paths if key in described}, **described}:
            path = [p if type(p) is int else str(p) for p in paths[key]] if key in paths else None
            # The file has no checksum, but it spells a nested name twice.
            if path and (joined := ".".join(map(str, path))) != key:
                raise ValueError(f"it has the two names {key!r} and {joined!r} for one item")
            self._add_item(str(key), path, described.pop(key), places.take(key))
        self._names += map(str, places.files)

    def _add_item(self, key: str, path: Any, item: Any, places: dict[Any, Any]) -> None:
        kind: tuple[Any, ...] = (path, None, ())
        boxes, count = tuple[int, ...](), 1
        if isinstance(item, _Tensor):
            if not item.is_even:
                raise ValueError(f"{key} has too many dimensions, or others than a chunk of it")
            kind, boxes, count = (path, item.dtype, item.shape), tuple(item.boxes), item.count
        elif not isinstance(item, _Record):
            raise ValueError(f"{key} is neither a tensor nor an object")
        *known, rows = self._items.setdefault(key, (*kind, array("q")))
        if tuple(known) != kind:
            raise ValueError(f"it disagrees with another rank's on {key}")
        axes, seen = len(kind[2]), set()
        for number in range(count):
            box = boxes[2 * axes * number : 2 * axes * (number + 1)]
            file, start, length = places[offsets := box[:axes]]
            if start < 0 or length <= 0:
                raise ValueError("a chunk's place is negative or empty")
            rows.extend((*box, len(self._names) + file, start, length))
            seen.add(offsets)
        if len(seen) < count:
            raise ValueError(f"the chunks of {key} overlap")

    def finish(self) -> tuple[Any, ...]:
        """The files have a number, the end of their last chunk, and their count of elements."""
        files: dict[str, list[int]] = {}
        for key, (path, dtype, shape, numbers) in self._items.items():
            axes, rows = len(shape), array("q")
            listed = list(zip(*[iter(numbers)] * (2 * axes + 3), strict=True))
            for name, _, _ in () if dtype else listed:  # a rank of replicas is a rank too
                files.setdefault(self._names[name], [len(files), 0, 0])
            # Each rank's own metadata lists the replicas that it holds. The first one counts.
            for *box, name, start, length in sorted({r[:axes]: r for r in listed[::-1]}.values()):
                file = files.setdefault(self._names[name], [len(files), 0, 0])
                file[1] = max(file[1], start + length)
                file[2] += math.prod(box[axes:]) if dtype else 0
                rows.extend((*box, file[0], start, length))
            self._items[key] = path, dtype, shape, rows.tobytes()
        return files, self._items, self._has_ids, self._notes


def main() -> None:
    gc.disable()
    sizes, table = list(map(int, sys.stdin.buffer.readline().split())), _Table()
    pickles, size = [sys.stdin.buffer.read(size) for size in sizes][::-1], sum(sizes)
    for limit, most in (
        (resource.RLIMIT_DATA, (256 << 20) + 24 * size),
        (resource.RLIMIT_CPU, 10 + (size >> 20)),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard < 0 else min(most, hard), hard))
    try:
        for number in range(len(sizes)):
            print(number, file=sys.stderr, flush=True)
            table.add(_load_last(pickles))
        marshal.dump(table.finish(), sys.stdout.buffer)
    except Exception as error:
        is_cut = isinstance(error, EOFError) or "truncated" in str(error)
        cause = str(error) if type(error) is ValueError else repr(error)
        sys.exit(CUT_SHORT if is_cut else " ".join(cause[:300].split()))


if __name__ == "__main__":
    main()
