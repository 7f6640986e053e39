"""A script that turns DCP's `.metadata` pickles into plain tables.

They can list millions of chunks, which only Python's C unpickler reads fast enough. A crafted
pickle can crash that or exhaust its memory, so this runs as a process of its own, within limits.
Every class that a pickle names is replaced by an inert one. It imports only the standard library.

Standard input: the marshalled list of pickles. Standard output: the marshalled table.
Standard error: the number of each pickle as it is begun, and then what is wrong with it.
"""

import gc
import io
import marshal
import math
import pickle
import resource
import sys
from array import array
from typing import Any

CUT_SHORT = "cut short"
_MOST_DIMENSIONS = 64
_RECORDS = (
    *("Metadata", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata"),
    *("ChunkStorageMetadata", "MetadataIndex", "_StorageInfo"),
)


class _Record:
    """Gets its attributes from the unpickler itself, which is what makes it fast."""

    offset: Any = None
    chunks: Any = None
    planner_data: Any = None
    storage_meta: Any = None
    transform_descriptors: Any = None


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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("torch", "Size"):
            return tuple
        is_record = module.startswith("torch.distributed.") and name in _RECORDS
        return _Record if is_record else type(name, (_Anything,), {})


def _dtype_name(properties: Any) -> str:
    state = properties.state
    return str((state["dtype"] if isinstance(state, dict) else state[0]).__name__)


class _Table:
    def __init__(self) -> None:
        self.files: dict[str, list[int]] = {}
        """Each one's number, the end of its last chunk, and its elements."""
        self.items: dict[str, tuple[Any, ...]] = {}
        """Each one's path, type, shape, and by their offsets the chunks' sizes and places."""
        self.has_ids = True

    def _place(self, info: Any, elements: int) -> tuple[int, int, int]:
        if info.transform_descriptors:
            raise ValueError(f"its chunks are packed with {list(info.transform_descriptors)}")
        if info.offset < 0 or info.length <= 0:
            raise ValueError("a chunk's place is negative or empty")
        file = self.files.setdefault(str(info.relative_path), [len(self.files), 0, 0])
        file[1], file[2] = max(file[1], info.offset + info.length), file[2] + elements
        return file[0], info.offset, info.length

    def add(self, metadata: Any) -> None:
        places = {(index.fqn, index.offset): info for index, info in metadata.storage_data.items()}
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        self.has_ids &= bool(getattr(metadata.storage_meta, "save_id", None))
        described = metadata.state_dict_metadata
        for key in {**{key: None for key in paths if key in described}, **described}:
            item = described[key]
            path = [p if type(p) is int else str(p) for p in paths[key]] if key in paths else None
            # The file has no checksum, but it spells a nested name twice.
            if path and (joined := ".".join(map(str, path))) != key:
                raise ValueError(f"it has the two names {key!r} and {joined!r} for one item")
            if item.chunks is None:
                place = self._place(places[key, None], 0)
                self.items.setdefault(str(key), (path, None, (), {(): place}))
                continue
            own: tuple[Any, ...] = (
                path,
                _dtype_name(item.properties),
                tuple(array("q", item.size)),
                {},
            )
            *kind, chunks = self.items.setdefault(str(key), own)
            if len(item.size) > _MOST_DIMENSIONS:
                raise ValueError(f"{key} has over {_MOST_DIMENSIONS} dimensions")
            if tuple(kind) != own[:3]:
                raise ValueError(f"it disagrees with another rank's on {key}")
            # Each rank's own metadata lists the replicas that it holds.
            earlier, count = set(chunks), 0
            for chunk in item.chunks:
                if len(chunk.offsets) != len(item.size) or len(chunk.sizes) != len(item.size):
                    raise ValueError(f"a chunk of {key} has other dimensions than the whole")
                if (elements := math.prod(chunk.sizes)) and chunk.offsets not in earlier:
                    place = self._place(places[key, chunk.offsets], elements)
                    chunks[chunk.offsets], count = (*chunk.sizes, *place), count + 1
            if len(chunks) != len(earlier) + count:
                raise ValueError(f"the chunks of {key} overlap")

    def marshalled(self) -> bytes:
        items = {}
        for key, (*kind, chunks) in self.items.items():
            rows = array("q", [n for offsets in sorted(chunks) for n in offsets + chunks[offsets]])
            items[key] = (*kind, rows.tobytes())
        return marshal.dumps((self.files, items, self.has_ids))


def main() -> None:
    gc.disable()
    pickles, table = marshal.load(sys.stdin.buffer), _Table()
    size = sum(map(len, pickles))
    for limit, most in (
        (resource.RLIMIT_DATA, (256 << 20) + 24 * size),
        (resource.RLIMIT_CPU, 10 + (size >> 20)),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard < 0 else min(most, hard), hard))
    try:
        for number, data in enumerate(pickles):
            print(number, file=sys.stderr, flush=True)
            table.add(_Unpickler(io.BytesIO(data)).load())
        sys.stdout.buffer.write(table.marshalled())
    except Exception as error:
        is_cut = isinstance(error, EOFError) or "truncated" in str(error)
        cause = str(error) if type(error) is ValueError else repr(error)
        sys.exit(CUT_SHORT if is_cut else " ".join(cause[:300].split()))


if __name__ == "__main__":
    main()
