"""Chains of views against numpy, on any range of their bytes, and what reading them costs."""

import math
import random
from itertools import pairwise, product

import numpy as np
import pytest

from shardmill_workers.checkpoint.tensor import Tensor, assemble, concatenate, stack, zeros
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer import strided
from shardmill_workers.transfer.content import Notes, SourceEntry, Stored, reads_of, value_of


class Disk:
    """Holds arrays as files, and counts what is read of them."""

    def __init__(self):
        self.files, self.bytes_read, self.runs, self.notes = [], 0, 0, Notes()

    def tensor(self, array):
        self.files.append(memoryview(array.tobytes()))
        size = array.nbytes
        entry = SourceEntry(len(self.files) - 1, FileInfo("file", size, ""), "", 0, size, None)
        return Tensor(DTYPES[array.dtype.name], array.shape, Stored(entry, 0, size))

    def read(self, tensor, start=0, stop=None):
        blocks = []
        for part in tensor.content.parts(start, tensor.nbytes if stop is None else stop):
            for run in reads_of(part):
                run.data = self.files[run.entry.number][run.start :][: run.length]
                assert len(run.data) == run.length > 0
                self.bytes_read, self.runs = self.bytes_read + run.length, self.runs + 1
            blocks.append(bytes(value_of(part, self.notes)))
            assert len(blocks[-1]) == part.length > 0
        return b"".join(blocks)


def spans(chance, length):
    cuts = sorted(chance.randint(0, length) for _ in range(chance.randint(0, 3)))
    return list(pairwise([0, *cuts, length]))


def boxes(chance, shape):
    """Uneven, unordered, some empty, and with each slab cut in its own way."""
    if not shape:
        return [()]
    found = [(span, *rest) for span in spans(chance, shape[0]) for rest in boxes(chance, shape[1:])]
    return chance.sample(found, len(found))


def factors(chance, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(chance.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return chance.sample([*shape, count], len(shape) + 1)


def viewed(chance, tensor, array):
    axis = chance.randrange(array.ndim)
    length = array.shape[axis]
    match chance.choice(["narrow", "reshape", "permute", "cast", "pad", "join", "stack", "cut"]):
        case "narrow":
            start = chance.randint(0, length // 2)
            stop = chance.randint(min(start + (chance.random() < 0.95), length), length)
            return tensor.narrow(axis, start, stop - start), array.take(range(start, stop), axis)
        case "reshape":
            shape = factors(chance, array.size)
            return tensor.reshape(*shape), array.reshape(shape)
        case "permute":
            order = chance.sample(range(array.ndim), array.ndim)
            return tensor.permute(*order), array.transpose(order)
        case "cast":
            name = chance.choice(["float16", "float32", "float64"])
            by_way_of = array if name == "float64" else array.astype("float32")
            return tensor.cast(DTYPES[name], ""), by_way_of.astype(name)
        case "pad":
            widths = [(0, chance.randint(0, 3) * (i == axis)) for i in range(array.ndim)]
            shape = tuple(widths[i][1] if i == axis else n for i, n in enumerate(array.shape))
            return concatenate([tensor, zeros(tensor.dtype, shape)], axis), np.pad(array, widths)
        case "join":
            return concatenate([tensor, tensor], axis), np.concatenate([array, array], axis)
        case "stack":
            return stack([tensor, tensor]).select(0, 1), array
    lengths = [stop - start for start, stop in spans(chance, length)]
    parts = np.split(array, np.cumsum(lengths)[:-1], axis)
    return concatenate(tensor.split(axis, lengths)[::-1], axis), np.concatenate(parts[::-1], axis)


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_views_is_numpys(seed, is_tiled, monkeypatch):
    if is_tiled:  # so that small tensors take the paths of large ones
        limits = {"PART_BYTES": 64, "_TRANSPOSED_TILE_BYTES": 200, "_LEAST_DIRECT_BYTES": 40}
        for name, value in (limits | {"GAP_BYTES": 8}).items():
            monkeypatch.setattr(strided, name, value)
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(120):
        disk, shape = Disk(), tuple(chance.randint(1, 8) for _ in range(chance.randint(1, 3)))
        array = numbers.standard_normal(shape).astype(chance.choice(["float16", "float32"]))
        pieces = [
            (tuple(start for start, _ in box), disk.tensor(array[tuple(slice(*s) for s in box)]))
            for box in boxes(chance, shape)
        ]
        tensor = assemble(shape, pieces) if chance.random() < 0.6 else disk.tensor(array)
        for _ in range(chance.randint(1, 6)):
            tensor, array = viewed(chance, tensor, array)
        assert (tensor.shape, tensor.dtype.name) == (array.shape, array.dtype.name)
        assert disk.read(tensor) == array.tobytes()
        start, stop = sorted(chance.randint(0, array.nbytes) for _ in range(2))
        assert disk.read(tensor, start, stop) == array.tobytes()[start:stop]


def in_blocks(disk, array, counts):
    steps = [length // count for length, count in zip(array.shape, counts, strict=True)]
    corners = product(*map(range, [0, 0], array.shape, steps))
    pieces = [((r, c), disk.tensor(array[r : r + steps[0], c : c + steps[1]])) for r, c in corners]
    return assemble(array.shape, pieces)


VIEWS = {
    "whole": (lambda t: t, lambda a: a),
    "transposed": (lambda t: t.permute(1, 0), lambda a: a.T),
    "columns": (lambda t: t.narrow(1, 100, 300), lambda a: a[:, 100:400]),
    "transposed, cast": (
        lambda t: t.permute(1, 0).cast(DTYPES["float64"], ""),
        lambda a: a.T.astype("float64"),
    ),
    "cast, transposed": (
        lambda t: t.cast(DTYPES["float64"], "").permute(1, 0),
        lambda a: a.T.astype("float64"),
    ),
    "rotary halves": (
        lambda t: t.reshape(16, 64, 2, -1).permute(0, 2, 1, 3).reshape(2048, -1),
        lambda a: a.reshape(16, 64, 2, -1).transpose(0, 2, 1, 3),
    ),
    "one of fused heads, transposed": (
        lambda t: t.reshape(8, 4, 64, -1).select(1, 2).reshape(512, -1).permute(1, 0),
        lambda a: a.reshape(8, 4, 64, -1)[:, 2].reshape(512, -1).T,
    ),
    "there and back": (
        lambda t: concatenate([t.permute(1, 0)] * 2).permute(1, 0).narrow(1, 0, 1536),
        lambda a: a,
    ),
}


@pytest.mark.parametrize("counts", [(1, 1), (8, 1), (1, 8), (4, 2)], ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_reads_little_more_than_it_gives(name, counts):
    disk, (ours, numpys) = Disk(), VIEWS[name]
    array = np.arange(2048 * 1536, dtype="float32").reshape(2048, 1536)
    expected = numpys(array)
    assert disk.read(ours(in_blocks(disk, array, counts))) == expected.tobytes()
    needed = 4 * math.prod(expected.shape)
    assert disk.bytes_read <= 1.25 * needed
    assert disk.runs <= needed / 250


@pytest.mark.parametrize(
    ("starts", "problem"),
    [([0], "gap"), ([0, 1, 2], "overlap"), ([0, 0, 2], "overlap"), ([0, 3], "outside")],
)
def test_pieces_must_tile(starts, problem):
    piece = Disk().tensor(np.zeros((3, 2), "float32"))
    with pytest.raises(ValueError, match=problem):
        assemble((3, 4), [((0, start), piece) for start in starts])


def test_pieces_that_cut_each_other_endlessly_are_refused_at_once():
    piece = Tensor(DTYPES["uint8"], (20_000,), None)
    with pytest.raises(ValueError, match="overlap"):
        assemble((40_000,), [((start,), piece) for start in range(20_001)])


@pytest.mark.parametrize("change", [0, 1])
def test_replicas_are_compared_where_they_overlap(change):
    disk, array, note = Disk(), np.arange(6, dtype="float32"), ("differs", "name")
    second = np.array([3 + change, 4, 5], "float32")
    pieces = [((0,), disk.tensor(array[:4])), ((3,), disk.tensor(second))]
    assert disk.read(assemble((6,), pieces, note)) == array.tobytes()
    assert (note in disk.notes) == bool(change)
