"""The views of the architecture rules against numpy, on tensors that are cut as ranks cut them."""

import math
import random

import numpy as np
import pytest

from shardmill_workers.checkpoint.architectures.views import Fused, Reordered, Transposed
from shardmill_workers.checkpoint.tensor import Tensor, concatenate
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.transfer.content import Constant, Notes, value_of

pytestmark = pytest.mark.parametrize("seed", range(40))


def random_arrays(rng, all_rows):
    """Biases, matrices or stacks, of one type and with no value twice."""
    rest = [rng.randint(1, 4) for _ in range(rng.randint(0, 2))]
    values = np.arange(sum(all_rows) * math.prod(rest), dtype=rng.choice(["int16", "float32"]))
    return np.split(values.reshape(-1, *rest), np.cumsum(all_rows)[:-1])


def sharded(rng, array):
    axis = rng.randrange(array.ndim)
    cuts = sorted(rng.randint(0, array.shape[axis]) for _ in range(rng.randint(0, 3)))
    dtype, pieces = DTYPES[array.dtype.name], np.split(array, cuts, axis)
    return concatenate([Tensor(dtype, p.shape, Constant(p.tobytes())) for p in pieces], axis)


def assert_equal(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        data = b"".join(value_of(part, Notes()) for part in tensor.content.parts(0, tensor.nbytes))
        assert (tensor.shape, data) == (array.shape, array.tobytes())


def assert_maps(rng, view, sizes, before, after):
    applied = view.apply([sharded(rng, array) for array in before], sizes)
    assert_equal(applied, after)
    assert_equal(view.undo(applied, sizes), before)
    assert_equal(view.undo([sharded(rng, array) for array in after], sizes), before)


def test_fused_takes_each_groups_rows_in_turn(seed):
    rng = random.Random(seed)
    groups = rng.randint(1, 4)
    sizes = {name: groups * rng.randint(1, 5) for name in "qkv"[: rng.randint(1, 3)]}
    parts = random_arrays(rng, list(sizes.values()))
    fused = np.concatenate([np.split(part, groups)[g] for g in range(groups) for part in parts])
    assert_maps(rng, Fused(tuple(sizes), "groups"), sizes | {"groups": groups}, parts, [fused])


def test_reordered_permutes_the_rows(seed):
    rng = random.Random(seed)
    sizes = {name: rng.randint(1, 4) for name in "abcd"[: rng.randint(1, 4)]}
    order, count = rng.sample(range(len(sizes)), len(sizes)), math.prod(sizes.values())
    rows = np.arange(count).reshape(*sizes.values()).transpose(order).ravel()
    arrays = random_arrays(rng, [count] * rng.randint(1, 2))
    view = Reordered(tuple(sizes), tuple(order))
    assert_maps(rng, view, sizes, arrays, [array[rows] for array in arrays])


def test_transposed_turns_all_but_a_bias(seed):
    rng = random.Random(seed)
    arrays = random_arrays(rng, [rng.randint(1, 9) for _ in range(rng.randint(1, 2))])
    assert_maps(rng, Transposed(), {}, arrays, [array.T for array in arrays])
