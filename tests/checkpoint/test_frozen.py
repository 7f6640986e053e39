"""Stage 3's frozen weights, of which every rank's model states hold a piece."""

import random
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from shardmill_workers.errors import ShardmillError
from shardmill_workers.transfer import entries, scheduling
from tests.support.checkpoints import (
    assert_same_bits,
    convert,
    load,
    read_weights,
    rewrite,
    verify,
)
from tests.support.synthetic import random_state, write_zero

FRAGMENTS = "frozen_param_fragments"
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def path_of(tag, rank):
    return tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def pieces_of(frozen, rank, ranks):
    return {
        name: pad(t.flatten(), (0, -t.numel() % ranks)).chunk(ranks)[rank].clone()
        for name, t in frozen.items()
    }


def write_run(tag, frozen, ranks, change=lambda tree, rank: None):
    shapes = {name: tensor.shape for name, tensor in frozen.items()}
    write_zero(tag, random_state({"w": (5,)}), [["w"]], ranks, 3, frozen_param_shapes=shapes)
    first = load(path_of(tag, 0))
    for rank in range(ranks):
        change(tree := first | {FRAGMENTS: pieces_of(frozen, rank, ranks)}, rank)
        torch.save(tree, path_of(tag, rank))
    return tag


def tensors(sizes):
    return {
        f"f{n}": torch.randn(size, generator=torch.manual_seed(n)) for n, size in enumerate(sizes)
    }


def lay_out_its_own_way(tree, rank):
    """In any order, after any client state, and perhaps as views of one storage."""
    chance = random.Random(rank)
    pieces = chance.sample(list(tree.pop(FRAGMENTS).items()), len(tree["frozen_param_shapes"]))
    names, own = zip(*pieces, strict=True)
    if chance.random() < 0.5:
        own = torch.cat(own).split([len(piece) for piece in own])
    tree["client"] = [torch.ones(chance.randrange(40)) for _ in range(chance.randrange(3))]
    tree[FRAGMENTS] = dict(zip(names, own, strict=True))


@seeded
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=12), st.integers(1, 20), st.integers(1, 20)
)
def test_pieces_are_found_wherever_each_rank_put_them(sizes, before, after):
    frozen = tensors(sizes)
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "PART_BYTES", 28)
        tag = write_run(Path(scratch, "tag"), frozen, before, lay_out_its_own_way)
        convert(tag, weights := Path(scratch, "weights"), format="safetensors")
        assert_same_bits({n: t for n, t in read_weights(weights).items() if n != "w"}, frozen)
        convert(tag, zero := Path(scratch, "zero"), format="zero", dp=after)
        for rank in range(after):
            assert_same_bits(load(path_of(zero, rank))[FRAGMENTS], pieces_of(frozen, rank, after))
        assert verify(tag, zero)["ok"]


def flip_a_bit(path, piece):
    """Return the name of the entry that holds it."""
    data, wanted = bytearray(path.read_bytes()), piece.numpy().tobytes()
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if archive.read(name) == wanted)
    data[data.index(wanted) + len(wanted) // 2] ^= 1
    path.write_bytes(data)
    return name


@pytest.mark.parametrize("options", [{"format": "safetensors"}, {"format": "zero", "dp": 7}])
@pytest.mark.parametrize(("rank", "name"), [(0, "f0"), (9, "f1"), (17, "f2")])
def test_a_flipped_bit_is_named(rank, name, options, run, out, monkeypatch):
    monkeypatch.setattr(scheduling, "_LEAST_TASK_BYTES", 1000)
    write_run(run, frozen := tensors([900, 5000, 1007]), 18)
    entry = flip_a_bit(path_of(run, rank), pieces_of(frozen, rank, 18)[name])
    with pytest.raises(ShardmillError, match=rf"rank_{rank}_mp.* its entry {entry} fails its CRC"):
        convert(run, out, **options)


def test_verify_checks_the_pieces_that_an_output_leaves_out(run, out):
    write_run(run, frozen := tensors([900, 5000, 1007]), 4)
    convert(run, out, format="safetensors", trainable_only=True)
    assert verify(run, out)["ok"]
    entry = flip_a_bit(path_of(run, 2), pieces_of(frozen, 2, 4)["f1"])
    with pytest.raises(ShardmillError) as caught:
        verify(run, out)
    assert caught.value.result["damaged"] == [
        {"file": str(path_of(run, 2)), "problem": f"its entry {entry} fails its CRC"}
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.update(global_steps=8), "disagree on global_steps"),
        (lambda tree: tree[FRAGMENTS].update(f1=torch.ones(3)), "frozen f1 does not fit"),
        (lambda tree: tree[FRAGMENTS].update(f1=torch.ones(10).half()), "frozen f1 does not fit"),
        (lambda tree: tree[FRAGMENTS].pop("f1"), "f1"),
    ],
)
def test_a_rank_that_does_not_fit_is_named(change, message, run, out):
    rewrite(path_of(write_run(run, tensors([9, 20]), 4), 2), change)
    with pytest.raises(ShardmillError, match=f"rank_2_mp.*{message}"):
        convert(run, out, format="safetensors")


def test_another_ranks_file_is_not_taken_for_a_lost_one(run, out):
    write_run(run, tensors([9, 20]), 4)
    shutil.copy(path_of(run, 1), path_of(run, 2))
    with pytest.raises(ShardmillError, match=r"rank_2_mp.* was saved as zero_pp_rank_1_"):
        convert(run, out, format="safetensors")
