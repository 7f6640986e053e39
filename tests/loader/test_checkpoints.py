"""The loader saves and resumes by itself."""

import json
import logging
import os
import re
import threading

import pytest

from shardmill import ShardmillError
from shardmill.loader import TokenLoader, _checkpoints
from tests.loader.support import LENGTH, first_numbers, numbers
from tests.support.daemon import wait_until
from tests.support.files import read_tree


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "states"


@pytest.fixture
def make(data, folder):
    def make(size=2, **options):
        options = {"checkpoint_dir": folder, "checkpoint_interval": 5, **options}
        return TokenLoader(data, LENGTH, size, **options)

    return make


def train(loader, steps):
    with loader:
        return numbers(loader, steps)


def steps_in(folder):
    return [int(name[5:-5]) for name in read_tree(folder)]


def test_it_saves_keeps_resumes_and_logs_on_any_store(make, data, store_url, caplog):
    caplog.set_level(logging.INFO, "shardmill.loader")
    folder = f"{store_url}/states"
    drawn = train(make(checkpoint_dir=folder), 20)
    assert f"No loader checkpoint found at {folder}" in caplog.text
    assert re.search(rf"step 20 to {folder}/step-000000020\.json in \d+\.\d+ s", caplog.text)
    assert steps_in(folder) == [10, 15, 20]
    drawn += train(make(3, checkpoint_dir=folder, checkpoint_keep=2), 7)
    assert f"Loaded the loader checkpoint {folder}/step-000000020.json" in caplog.text
    assert drawn == first_numbers(data, 61)
    assert steps_in(folder) == [20, 25]


def test_it_never_runs_ahead_of_the_trainer(make, folder):
    with pytest.raises(KeyError), make(micro_batch_size=1, num_workers=1) as loader:
        numbers(loader, 20)
        raise KeyError("in step 10")
    assert steps_in(folder) == [0, 5]


def test_a_slow_store_does_not_hold_up_training(make, folder, monkeypatch):
    async def slow(*arguments, write=_checkpoints._write):
        assert released.wait(60)
        await write(*arguments)

    released = threading.Event()
    monkeypatch.setattr(_checkpoints, "_write", slow)
    with make() as loader:
        numbers(loader, 100)
        assert not folder.exists()
        released.set()
    assert steps_in(folder) == [90, 95, 100]


def test_any_step_that_the_model_names(make):
    train(make(2), 10)
    train(make(3), 21)
    for step in (0, 10, 12, 20, 27, 30, 35):
        assert make(7, resume_step=step).samples == min(step, 10) * 2 + max(step - 10, 0) * 3
    for step in (9, 36):
        with pytest.raises(ValueError, match=f"step {step}: it has those of steps 20, 25, 30"):
            make(resume_step=step)


def test_a_named_step_needs_a_checkpoint(make):
    with pytest.raises(ValueError, match="at step 5: it has none"):
        make(resume_step=5)


@pytest.mark.parametrize("by_state", [False, True])
def test_going_back_removes_the_states_that_were_ahead(make, folder, by_state):
    train(make(), 30)
    loader = make(4) if by_state else make(4, resume_step=7)
    if by_state:
        loader.load_state_dict(make(resume_step=7).state_dict())
    train(loader, 4)
    assert steps_in(folder) == [7, 10]
    assert (make().samples, make(resume_step=8).samples) == (26, 18)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: "",
        lambda text: text[:100],
        lambda text: "\0" * len(text),
        lambda text: "[]",
        lambda text: text.replace('"samples": 30', '"samples": 31'),
    ],
)
def test_a_damaged_state_falls_back_to_the_one_before(make, folder, caplog, spoil):
    train(make(), 15)
    newest = folder / "step-000000015.json"
    newest.write_text(spoil(newest.read_text()))
    assert make().step == 10
    assert f"Skipping a damaged loader checkpoint: {newest}" in caplog.text
    assert make(resume_step=15).samples == 30
    for file in folder.iterdir():
        file.write_text(newest.read_text())
    with pytest.raises(ShardmillError, match=r"every loader checkpoint in .* is damaged"):
        make()


def test_a_state_that_an_editor_saved_again_is_whole(make, folder):
    train(make(), 5)
    file = folder / "step-000000005.json"
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert make().step == 5


def test_other_settings_are_refused_and_the_folder_is_left_alone(make, folder):
    train(make(), 5)
    before = read_tree(folder)
    with pytest.raises(ValueError, match=r"step-000000005\.json .* seed was 0 and is 1"):
        make(seed=1)
    assert read_tree(folder) == before
    train(make(seed=1, allow_changes=True), 1)
    assert make(seed=1).step == 5


def test_only_rank_0_saves_and_its_peers_may_too(make, folder):
    train(make(rank=1, world_size=2), 10)
    assert not folder.exists()
    folder.mkdir()
    for name in ("notes.txt", f".step-000000005.json.{'0' * 32}"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    peers = [make(rank=0, world_size=2, checkpoint_keep=1) for _ in range(3)]
    for steps in (1, 99):
        for peer in peers:
            numbers(peer, steps)
        wait_until(lambda: any(folder.glob("step-*")))
    for peer in peers:
        peer.close()
    assert sorted(os.listdir(folder)) == ["notes.txt", "step-000000100.json"]


def test_a_failed_save_reaches_the_trainer(make, folder):
    loader = make()
    folder.write_text("a file is in the way")
    with pytest.raises(ShardmillError, match="could not save step"):
        train(loader, 6)
