import json
import warnings
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.loader import Curriculum, TokenLoader, _feed
from shardmill_workers.analysis.request import AnalyzeRequest
from tests.loader.support import LENGTH, counting, first_numbers, numbers
from tests.support.datasets import write_sharded
from tests.support.jobs import run

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setups")
    one, two = counting(folder / "one", 12), counting(folder / "two", 7, 100)
    out = str(folder / "analysis")
    run(AnalyzeRequest(source=one, destination=out, metrics="seqlen", seq_len=LENGTH, pad_id=21))
    easy_first = Curriculum(out, "seqlen", {0: 1, 9: 1, 10: 100})
    return {
        "single": {"data": one},
        "mix": {"data": {one: 0.7, two: 0.3}},
        "curriculum": {"data": {one: 2, two: 1}, "curriculum": easy_first},
    }


def run_legs(options, legs):
    """Each leg is a run of all its ranks, from the state that the one before it left."""
    state, drawn = None, []
    for world, micro, accumulation, steps, workers in legs:
        size = world * micro * accumulation
        layout = {"world_size": world, "micro_batch_size": micro, "num_workers": workers}
        shares, states = [], set()
        for rank in range(world):
            with TokenLoader(
                seq_len=LENGTH, global_batch_size=size, rank=rank, **layout, **options
            ) as loader:
                if state:
                    loader.load_state_dict(json.loads(state))
                shares.append([numbers(loader, accumulation) for _ in range(steps)])
                states.add(json.dumps(loader.state_dict()))
        (state,) = states
        drawn += [
            sample for step in zip(*shares, strict=True) for share in step for sample in share
        ]
    assert json.loads(state)["step"] == sum(leg[3] for leg in legs)
    assert drawn == first_numbers(count=len(drawn) + 1, **options)[:-1]


def legs(workers, most):
    small = st.integers(1, 3)
    return st.lists(
        st.tuples(small, small, small, st.integers(0, 5), workers), min_size=2, max_size=most
    )


names = st.sampled_from(["single", "mix", "curriculum"])


@settings(deadline=None, derandomize=True, max_examples=40)
@given(name=names, seed=st.integers(0, 9), legs=legs(st.just(0), 5))
@example(name="single", seed=0, legs=[(2, 3, 1, 2, 0), (3, 2, 2, 1, 0), (1, 1, 1, 13, 0)])
def test_any_stops_with_any_layouts_give_one_order(setups, name, seed, legs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_feed, "_LOAD_ROWS", 5)
        patch.setattr(_feed, "_ORDERED_ROWS", 12)
        run_legs({**setups[name], "seed": seed}, legs)


@pytest.mark.slow
@settings(deadline=None, derandomize=True, max_examples=3)
@given(name=names, legs=legs(st.integers(0, 2), 3))
@example(name="curriculum", legs=[(1, 3, 1, 6, 2), (2, 1, 1, 5, 1)])
@example(name="mix", legs=[(2, 1500, 3, 3, 3), (1, 5000, 1, 4, 2)])  # several loads a worker
def test_workers_change_nothing(setups, name, legs):
    run_legs(setups[name], legs)


def test_a_running_loader_can_go_back_and_far_ahead(data):
    with TokenLoader(data, LENGTH, 5, num_workers=1) as loader:
        batches = iter(loader)
        numbers(batches, 3)
        state, expected = loader.state_dict(), numbers(batches, 4)
        loader.load_state_dict(state)
        assert numbers(batches, 4) == expected
        loader.load_state_dict({**state, "samples": 50 * 10**15})
        assert sorted(numbers(batches, 10)) == list(range(50))


def test_a_stop_inside_a_step_takes_that_step_again(data):
    loader = TokenLoader(data, LENGTH, 6, micro_batch_size=2)
    drawn = numbers(loader, 5)
    assert (loader.step, loader.samples) == (1, 6)
    loader.load_state_dict(loader.state_dict())
    assert numbers(loader, 2) == drawn[6:]


def test_the_data_may_move_and_be_sharded_anew(tmp_path):
    rows = [range(10 * n, 10 * n + 10) for n in range(9)]
    before = TokenLoader(write_sharded(tmp_path / "a", rows, []), LENGTH, 3)
    after = TokenLoader(write_sharded(tmp_path / "b", rows, [2, 5], "int32"), LENGTH, 3)
    numbers(before, 2)
    after.load_state_dict(before.state_dict())
    assert numbers(after, 9) == numbers(before, 9)


@pytest.mark.parametrize("count", [64, 65])
def test_the_state_stays_under_4_kb(tmp_path, count):
    sources = {counting(tmp_path / f"{n}", 2, 2 * n): n + 1 for n in range(count)}
    loader = TokenLoader(sources, LENGTH, 4)
    loader.load_state_dict({**loader.state_dict(), "samples": 10**15})
    changed = TokenLoader(dict.fromkeys(sources, 1), LENGTH, 4, allow_changes=True)
    changed.load_state_dict(loader.state_dict())
    # A curriculum would lengthen each source's entry by 9 characters.
    assert len(json.dumps(changed.state_dict())) + 9 * 64 < 4000
    state, expected = changed.state_dict(), numbers(changed, 9)
    changed.load_state_dict(state)
    assert numbers(changed, 9) == expected


def test_other_settings_are_refused_with_what_differs(setups, tmp_path):
    one, two = setups["mix"]["data"]
    base = {"data": {one: 2, two: 1}, "seq_len": LENGTH, "global_batch_size": 3}
    loader = TokenLoader(**base)
    numbers(loader, 2)
    for change, message in [
        ({"seed": 5}, "seed was 0 and is 5"),
        ({"seq_len": 2, "shuffle": False}, "seq_len was 4 and is 2; shuffle was True"),
        ({"data": {one: 1, two: 1}}, "the weights were .*0.666667.* and are 0.5, 0.5"),
        ({"data": one}, "was 78 tokens in 2 datasets .* is 49 tokens in 1 dataset"),
        ({"data": {one: 2, counting(tmp_path / "new", 7, 5): 1}}, "other content in .*/new\\."),
        (setups["curriculum"], "the curriculum was added"),
    ]:
        other = TokenLoader(**{**base, **change})
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(loader.state_dict())
        assert other.step == 0
        other.load_state_dict(loader.state_dict(), allow_changes=True)
        assert (other.step, len(numbers(other, 1))) == (2, 3)


def test_going_on_with_new_data_repeats_nothing_of_the_old(tmp_path, caplog):
    a, b, c = (counting(tmp_path / f"{n}", 60, 100 * n) for n in range(3))
    state, drawn = None, []
    for data in (a, {a: 1, b: 3}, {a: 1, b: 3}, {a: 2, b: 1, c: 1}):
        loader = TokenLoader(data, LENGTH, 4, allow_changes=True)
        loader.load_state_dict(state or loader.state_dict())
        drawn += numbers(loader, 5)
        state = loader.state_dict()
    assert Counter(sample // 100 for sample in drawn) == {0: 40, 1: 35, 2: 5}
    for number, source in enumerate((a, b, c)):
        own = [sample for sample in drawn if sample // 100 == number]
        assert own == first_numbers(source, len(own))
    assert caplog.text.count("Going on from") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not in the format"),
        ({"version": 2}, "upgrade shardmill"),
        ({"samples": -1}, "its samples is -1"),
        ({"step": "3"}, "its step is '3'"),
        ({"offsets": []}, "do not agree"),
        ({"offsets": [-5]}, "do not agree"),
        ({"weights": [0]}, "do not agree"),
    ],
)
def test_a_damaged_state_is_refused(data, change, message):
    loader = TokenLoader(data, LENGTH, 2, allow_changes=True)
    with pytest.raises(ShardmillError, match=message):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_the_loader_is_a_stateful_of_dcp(setups, tmp_path):
    import torch.distributed.checkpoint as dcp

    saved, fresh = (TokenLoader(setups["mix"]["data"], LENGTH, 3) for _ in range(2))
    numbers(saved, 7)
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"loader": saved}, checkpoint_id=tmp_path)
        dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert numbers(fresh, 9) == numbers(saved, 9)


@pytest.mark.parametrize("name", ["single", "mix", "curriculum"])
def test_a_checkpoint_of_version_1_still_gives_its_order(setups, name):
    folder = SAMPLES / f"version-1-{name}"
    options = {"checkpoint_dir": folder, "checkpoint_interval": 2, **setups[name]}
    # Only rank 0 writes.
    loader = TokenLoader(
        seq_len=LENGTH, global_batch_size=4, rank=1, world_size=2, seed=1, **options
    )
    assert loader.step == 2
    assert numbers(loader, 20) == json.loads((folder / "next.json").read_text())
