"""Offsets and padding, over many sizes, groups and numbers of ranks."""

import asyncio
import random
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill_workers import storage
from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions as geometry
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer import fetching, packing, scheduling
from shardmill_workers.transfer.content import Constant, EntryRead, Slice, SourceEntry
from shardmill_workers.transfer.fetching import peek
from shardmill_workers.transfer.stripes import Gathered, Stripe, Striping
from tests.support import jobs
from tests.support.checkpoints import (
    assert_same_bits,
    convert,
    inspect,
    load,
    read_universal,
    read_weights,
    verify,
)
from tests.support.files import read_tree, write_tree
from tests.support.synthetic import STEP, random_state, write_zero

SHAPES = st.lists(st.integers(0, 7), max_size=3).map(tuple)
GROUPS = st.lists(st.lists(SHAPES, min_size=1, max_size=4), min_size=1, max_size=3)
RANKS = st.integers(1, 19)
STAGES = st.sampled_from([1, 2, 3])
seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def named(groups):
    names = [[f"g{i}.p{j}" for j in range(len(group))] for i, group in enumerate(groups)]
    pairs = (pair for both in zip(names, groups, strict=True) for pair in zip(*both, strict=True))
    return names, random_state(dict(pairs))


@seeded
@given(GROUPS, RANKS, STAGES, st.booleans())
def test_any_partitioning_is_undone(groups, dp, stage, old_padding):
    names, state = named([[(3,), *group] for group in groups])
    with tempfile.TemporaryDirectory() as scratch:
        tag = write_zero(Path(scratch, "tag"), state, names, dp, stage, old_padding=old_padding)
        convert(tag, Path(scratch, "out"))
        assert_same_bits(read_universal(Path(scratch, "out")), state)


def shard_tensors(path):
    saved = load(path)["optimizer_state_dict"]
    inner = saved.get("base_optimizer_state") or saved["optimizer_state_dict"]
    weights = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
    states = {(i, name): t for i, state in inner["state"].items() for name, t in state.items()}
    return states | {(index, "fp32"): weight for index, weight in enumerate(weights)}


@seeded
@given(GROUPS, RANKS, RANKS, STAGES, STAGES)
def test_resharding_there_and_back_gives_every_value(groups, n, m, stage, other_stage):
    names, state = named([[(3,), *group] for group in groups])
    with tempfile.TemporaryDirectory() as scratch:
        first, there, back, direct = (Path(scratch, name) for name in "abcd")
        write_zero(first, state, names, n, stage)
        write_zero(direct, state, names, m, other_stage)
        convert(first, there, format="zero", dp=m, stage=other_stage)
        convert(there, back, format="zero", dp=n, stage=stage)
        for expected, found in ((direct, there), (first, back)):
            for path in expected.glob("*optim_states.pt"):
                assert_same_bits(shard_tensors(found / path.name), shard_tensors(path))


@pytest.mark.parametrize(("stage", "n", "m"), [(3, 37, 33), (3, 3, 131), (2, 5, 40), (3, 64, 32)])
def test_small_pieces_are_dealt_to_many_ranks(store_url, stage, n, m, tmp_path):
    chance = random.Random(m)
    sizes = [0, 1, m - 1, m, m + 1, 300_007, *(chance.randrange(9000) for _ in range(60))]
    chance.shuffle(sizes)
    names, state = named([[(size,) for size in some] for some in (sizes[:50], sizes[50:])])
    expected = write_zero(tmp_path / "direct", state, names, m, 3)
    tag = write_zero(tmp_path / "tag", state, names, n, stage)
    convert(tag, f"{store_url}/out", format="zero", dp=m, stage=3)
    write_tree(tmp_path / "found", read_tree(f"{store_url}/out"))
    for path in expected.glob("*optim_states.pt"):
        assert_same_bits(
            shard_tensors(found := tmp_path / "found" / path.name), shard_tensors(path)
        )
        with zipfile.ZipFile(found) as archive:
            assert archive.testzip() is None


@seeded
@given(st.lists(st.binary(max_size=3000), min_size=1, max_size=30), st.integers(32, 70), st.data())
def test_any_stretch_of_a_stripe_holds_its_pieces(blobs, ranks, data):
    blobs = [blob * 200 for blob in blobs[:1]] + blobs
    pieces = [-(-len(blob) // ranks) for blob in blobs]
    striping = Striping([Constant(blob) for blob in blobs], pieces, ranks)
    start, stop = sorted(data.draw(st.integers(0, sum(pieces))) for _ in range(2))
    chosen = data.draw(st.lists(st.integers(0, ranks - 1), min_size=1))
    stretches = [Slice(Stripe(striping, rank), start, stop - start) for rank in chosen]
    for rank, found in zip(chosen, asyncio.run(peek(stretches, stop)), strict=True):
        pairs = zip(blobs, pieces, strict=True)
        whole = b"".join(blob[rank * n : (rank + 1) * n].ljust(n, b"\0") for blob, n in pairs)
        assert found == whole[start:stop]


@seeded
@given(st.lists(st.integers(1, 900), min_size=1, max_size=12), st.integers(16, 40), st.data())
def test_any_stretches_of_gathered_tiny_pieces_are_read_together(sizes, ranks, data):
    blobs = [random.Random(size).randbytes(size) for size in sizes]
    pieces = [-(-size // ranks) for size in sizes]
    cut = list(zip(blobs, pieces, strict=True))
    stripes = [
        Constant(b"".join(blob[rank * n : (rank + 1) * n].ljust(n, b"?") for blob, n in cut))
        for rank in range(ranks)
    ]
    stretches, expected = [], []
    for index in data.draw(st.lists(st.integers(0, len(sizes) - 1), min_size=1)):
        whole = Gathered(stripes, sum(pieces[:index]), pieces[index], sizes[index], True)
        start, stop = sorted(data.draw(st.integers(0, sizes[index])) for _ in range(2))
        stretches.append(Slice(whole, start, stop - start))
        expected.append(blobs[index][start:stop])
    assert asyncio.run(peek(stretches, max(sizes))) == expected


def test_a_task_that_writes_a_few_ranks_reads_only_their_tiny_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "_MOST_OPEN_LANES", 12)
    names, state = named([[(128 * 100,)] * 40])
    tag = write_zero(tmp_path / "tag", state, names, 128, 3)
    result = convert(tag, tmp_path / "out", format="zero", dp=127)
    assert result["stats"]["bytes_read"] < 3 * sum(path.stat().st_size for path in tag.iterdir())
    convert(tmp_path / "out", tmp_path / "universal")
    assert_same_bits(read_universal(tmp_path / "universal"), state)


def test_small_sub_groups_cost_no_task_for_each_rank(tmp_path):
    names, state = named([[(700,)] * 2] * 30)
    tag = write_zero(tmp_path / "tag", state, names, 3, 3)
    tree = load(path := tag / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    tree["frozen_param_shapes"] = {f"f{number}": torch.Size([600]) for number in range(30)}
    tree["frozen_param_fragments"] = {n: torch.randn(200) for n in tree["frozen_param_shapes"]}
    for rank in range(3):
        torch.save(tree, path.with_name(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"))
    convert(tag, tmp_path / "wide", format="zero", dp=20)
    result = convert(tmp_path / "wide", tmp_path / "wider", format="zero", dp=40)
    assert result["stats"]["tasks"] < 10
    assert verify(tag, tmp_path / "wider")["ok"]


@seeded
@given(st.lists(st.tuples(st.integers(0, 2**16), st.integers(1, 3000)), min_size=1, max_size=900))
def test_requests_cover_their_runs_and_waste_at_most_a_window(spans):
    file = FileInfo("/file", 1 << 30, "")
    entry = SourceEntry(0, file, "", 100, 1 << 29, None)
    more = [(number << 14, 10) for number in range(1000)]  # each gap alone is worth bridging
    runs = [EntryRead(entry, start, length) for start, length in spans + more]
    requests = fetching._coalesce(runs)
    assert sorted(id(run) for request in requests for run in request.runs) == sorted(map(id, runs))
    for request in requests:
        for run in request.runs:
            assert request.start <= entry.offset + run.start <= request.stop - run.length
    waste = sum(request.stop - request.start for request in requests) - sum(r.length for r in runs)
    assert waste <= storage.traits(file.location).window_bytes
    assert len(requests) < len(more)


@pytest.mark.parametrize("old_padding", [False, True])
def test_padding_over_the_last_three_of_768_ranks(old_padding, tmp_path):
    state = random_state({"weight": (512, 512), "bias": (4096,)})
    tag = write_zero(tmp_path / "tag", state, [["weight", "bias"]], 768, old_padding=old_padding)
    convert(tag, tmp_path / "out")
    assert_same_bits(read_universal(tmp_path / "out"), state)
    assert [rank["padding"] for rank in inspect(tag)["ranks"][-4:]] == [0, 328, 348, 348]


@pytest.mark.parametrize("format", ["universal", "safetensors"])
def test_tiny_pieces_on_many_ranks(format, tmp_path):
    shapes = {f"p{size}": (size,) for size in range(1, 400, 7)}
    state = random_state(shapes)
    tag = write_zero(tmp_path / "tag", state, [list(shapes)], 37, stage=3)
    convert(tag, tmp_path / "out", format=format)
    if format == "universal":
        assert_same_bits(read_universal(tmp_path / "out"), state)
    else:
        assert_same_bits(read_weights(tmp_path / "out"), {n: state[n, "fp32"] for n in shapes})


def test_a_step_kept_in_the_group_carries_over(tmp_path):
    tag = write_zero(tmp_path / "tag", random_state({"w": (5,)}), [["w"]], 2, step_in_group=True)
    convert(tag, tmp_path / "out")
    assert load(tmp_path / "out/zero/w/step.pt") == STEP
    assert load(tmp_path / "out/zero/optimizer_state.pt")["param_groups"][0]["step"] == STEP


@pytest.mark.parametrize(("stage", "dp", "page"), [(2, 3, 2), (3, 17, 2), (3, 17, 2048)])
def test_files_that_several_tasks_write_are_whole(stage, dp, page, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_PAGE_OUTPUTS", page)
    monkeypatch.setattr(scheduling, "_LEAST_TASK_BYTES", 1 << 20)
    shapes = {"large": (1031, 1021), "small": (33,), "middle": (500, 701)}
    state = random_state(shapes)
    tag = write_zero(tmp_path / "tag", state, [list(shapes)], dp, stage)
    weights = {name: state[name, "fp32"] for name in shapes}
    assert convert(tag, tmp_path / "universal")["stats"]["tasks"] > 10
    assert_same_bits(read_universal(tmp_path / "universal"), state)
    convert(tag, tmp_path / "torch", format="torch", dtype="fp16")
    assert_same_bits(read_weights(tmp_path / "torch"), {n: w.half() for n, w in weights.items()})
    convert(tag, tmp_path / "dcp", format="dcp")
    convert(tag, tmp_path / "zero", format="zero", dp=20 - dp, stage=5 - stage)
    for name in ("universal", "torch", "dcp", "zero"):
        assert verify(tag, tmp_path / name)["ok"]


def test_no_file_has_two_writers_when_a_job_spans_machines(tmp_path, monkeypatch):
    class Cluster(InlineEngine):
        spans_machines = True

    monkeypatch.setattr(scheduling, "_LEAST_TASK_BYTES", 1 << 20)
    monkeypatch.delattr(storage, "write_at")
    state = random_state({"large": (1031, 1021)})
    tag = write_zero(tmp_path / "tag", state, [["large"]], 2)
    jobs.run(ConvertRequest(source=str(tag), destination=f"{tmp_path}/out"), engine=Cluster())
    assert_same_bits(read_universal(tmp_path / "out"), state)


@seeded
@given(st.integers(0, 40), RANKS)
def test_round_robin_is_undone(count, ranks):
    declared = list(range(count))
    stored = geometry.round_robin(declared, ranks)
    assert stored == sorted(declared, key=lambda index: index % ranks)
    assert geometry.undo_round_robin(stored, ranks) == declared


@seeded
@given(st.lists(st.integers(0, 50), max_size=6), RANKS)
def test_stage3_padding_is_counted_for_each_rank(sizes, ranks):
    masks = [torch.arange(size + -size % ranks).view(ranks, -1) >= size for size in sizes if size]
    expected = sum((mask.sum(dim=1) for mask in masks), torch.zeros(ranks))
    assert geometry.stage3_padding(sizes, ranks) == expected.tolist()
