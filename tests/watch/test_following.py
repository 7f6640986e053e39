"""Which checkpoints a watch converts, and when."""

import asyncio
import os
import shutil
import time

import pytest

from shardmill_workers import storage
from shardmill_workers.errors import StorageError
from shardmill_workers.watch import follower
from tests.support.checkpoints import assert_same_bits, convert, read_weights, rewrite, weight_truth
from tests.support.files import read_tree, upload, write_tree
from tests.watch.runs import DATA, OTHER_TAG, TAG, TRAINER, Watch, names, record, save

TITAN = DATA / "frameworks/titan-llama-dp2/checkpoint/step-3"
DONE, REMOVED = "converted", "removed"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "eval"


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine, no save is given up for dead."""
    monkeypatch.setattr(follower, "PATIENCE_LOOKS", 1e9)


def saved_as_verl(folder):
    convert(TAG, folder / "actor", format="verl", dp=2)
    for name in ("shardmill.json", "fsdp_config.json"):
        (folder / "actor" / name).unlink()
    return folder


def saved_as_megatron(folder):
    convert(TRAINER, folder, format="megatron")
    return next(folder.glob("iter_*"))


def saved_under_fsdp(folder):
    convert(TRAINER, folder, format="dcp", bundle=True)
    (folder / "shardmill.json").unlink()
    return folder


def saved_by_trainer_alone(folder):
    shutil.copytree(TRAINER, folder, ignore=shutil.ignore_patterns("global_step*", "latest"))
    return folder


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("name", "make", "last"),
    [
        ("checkpoint-20", lambda _: TRAINER, "trainer_state.json"),
        ("checkpoint-20", saved_by_trainer_alone, "trainer_state.json"),
        ("checkpoint-20", saved_under_fsdp, "trainer_state.json"),
        ("global_step20", lambda _: TAG, ""),
        ("checkpoint/step-20", lambda _: TITAN, ".metadata"),
        ("global_step_20", saved_as_verl, "optim_world_size_2_rank_1.pt"),
        ("iter_0000020", saved_as_megatron, ".metadata"),
    ],
    ids=["trainer", "plain-trainer", "fsdp-trainer", "deepspeed", "torchtitan", "verl", "megatron"],
)
def test_no_job_is_made_until_the_last_byte_is_there(
    name, make, last, backwards, run, out, patient
):
    files = read_tree(make(run.with_name("made")))
    watch = Watch(run, out / "{step}", dtype="bf16")
    for file in sorted(sorted(files, reverse=backwards), key=lambda f: f.endswith(last)):
        for data in (files[file][: len(files[file]) // 2], files[file]):
            assert not watch.jobs, file
            write_tree(run / name, {file: data})
            assert set(watch.look(2).states.values()) <= {"waiting", "converting", DONE}, file
    watch.until({20: DONE}).look(3)
    assert [outcome.state for outcome in watch.outcomes.values()] == ["succeeded"]
    assert record(out / "20")["step"] == 20 and not watch.ledger.warnings()


def test_a_step_waits_for_the_tracker_of_megatron_and_verl(run, out, patient):
    saved_as_verl(run / "global_step_20")
    (tracker := run / "latest_checkpointed_iteration.txt").write_text("10")
    watch = Watch(run, out / "{step}").look(5)
    assert "still names step 10" in watch.ledger.steps[20].detail and not watch.jobs
    tracker.write_text("20")
    watch.until({20: DONE})


def test_the_actor_is_not_taken_for_a_critic_that_is_yet_to_come(run, out, patient):
    step = saved_as_verl(run / "global_step_20")
    watch = Watch(run, out / "{step}", model_key="critic").look(5)
    assert not watch.jobs
    save(step / "actor", step / "critic")
    watch.until({20: DONE})
    assert record(out / "20")["source_location"] == str(step / "critic")


def test_any_tag_is_followed_and_copies_and_outputs_in_the_run_are_not(run):
    save(TAG, run / "after-warmup")
    save(TRAINER, run / "checkpoint-10")
    save(TRAINER, run / "tmp-checkpoint-20")
    write_tree(run, {"logs/events": b"1", "checkpoint-10-merged/model.safetensors": b""})
    (run / "best").symlink_to("checkpoint-10/global_step3")
    watch = Watch(run, run / "step-{step}").until({3: DONE, 10: DONE}).look(8)
    assert watch.states == {3: DONE, 10: DONE} and len(watch.jobs) == 2
    assert not watch.ledger.warnings()


def test_a_tag_that_is_saved_over_gives_each_step(run, out):
    save(TAG, run / "last")
    watch = Watch(run, out / "{step}").until({3: DONE})
    shutil.rmtree(run / "last")
    for file in save(TAG, run / "next").glob("*model_states.pt"):
        rewrite(file, lambda tree: tree.update(global_steps=9))
    (run / "next").rename(run / "last")
    watch.until({3: DONE, 9: DONE})
    assert [job.expected_step for job in watch.jobs] == [3, 9]


def test_damaged_and_rotated_steps_are_reported_and_the_watch_goes_on(run, out):
    for step in (1, 2, 3):
        victim = next(save(TAG, run / f"global_step{step}").glob("*rank_1_*"))
        data = bytearray(victim.read_bytes())
        data[len(data) // 2 : len(data) // 2 + 64] = bytes(range(64))
        victim.write_bytes({1: data[:100], 2: data, 3: b""}[step])
    watch = Watch(run, out / "{step}", format="universal", allow_loader_faults=True).look()
    shutil.rmtree(run / "global_step3")
    save(TAG, run / "global_step4")
    watch.until({1: "damaged", 2: "failed", 3: "gone", 4: DONE})
    assert [warning[:7] for warning in watch.ledger.warnings()] == ["step 1:", "step 2:", "step 3:"]
    for step in (1, 2):
        save(TAG, run / f"global_step{step}")
    assert not watch.until({1: DONE, 2: DONE, 3: "gone", 4: DONE}).ledger.warnings()[1:]


def test_a_step_saved_again_is_converted_again_and_outlives_those_rolled_back(run, out):
    for step in range(1, 6):
        save(TAG, run / f"global_step{step}")
    watch = Watch(run, out / "{step}", keep=2)
    watch.until({1: REMOVED, 2: REMOVED, 3: REMOVED, 4: DONE, 5: DONE})
    for step in (3, 4):
        shutil.rmtree(run / f"global_step{step}")
        save(OTHER_TAG, run / f"global_step{step}")
    watch.until(lambda: len(watch.jobs) == 7).look(3)
    assert names(out) == ["3", "4"]
    for step in names(out):
        assert_same_bits(read_weights(out / step), weight_truth("z2-sgd"))


def test_a_restart_does_not_bring_back_what_was_rolled_back(run, out):
    for step in (1, 2, 3):
        for file in save(TAG, run / f"global_step{step}").iterdir():
            os.utime(file, (step, step))
    watch = Watch(run, out / "{step}", keep=1).until({1: REMOVED, 2: REMOVED, 3: DONE})
    shutil.rmtree(run / "global_step2")
    save(OTHER_TAG, run / "global_step2")
    watch.until(rolled_back := {1: REMOVED, 2: DONE, 3: REMOVED})
    again = Watch(run, out / "{step}", keep=1)
    asyncio.run(again.follower.conversions.adopt_outputs())
    assert not again.until(rolled_back).look(3).jobs and names(out) == ["2"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_new_lower_step_is_kept_beside_the_highest(is_stopped, run, out):
    """It may come of a roll-back, or be a copy that arrived late."""
    for step in (10, 20, 30):
        save(TAG, run / f"global_step{step}")
    watch = Watch(run, out / "{step}", keep=2).until({10: REMOVED, 20: DONE, 30: DONE})
    stays = {5: [5, 20, 30], 6: [5, 6, 20, 30], 7: [6, 7, 20, 30], 31: [7, 30, 31], 32: [31, 32]}
    for step, expected in stays.items():
        time.sleep(0.02)  # file times are coarse
        save(TAG, run / f"global_step{step}")
        if is_stopped:
            watch = Watch(run, out / "{step}", keep=2)
            asyncio.run(watch.follower.conversions.adopt_outputs())
        before = len(watch.jobs)
        watch.until(lambda w=watch, step=step: w.states.get(step) in (DONE, REMOVED)).look(3)
        assert sorted(map(int, names(out))) == expected and len(watch.jobs) == before + 1


def test_half_of_a_second_save_is_not_mixed_with_the_first(run, out, patient):
    tag = save(TAG, run / "global_step1")
    watch = Watch(run, out / "{step}").until({1: DONE})
    for file in TAG.iterdir():
        assert len(watch.look(4).jobs) == 1
        shutil.copyfile(file, tag / file.name)
    watch.until(lambda: len(watch.jobs) == 2)


def test_what_leaves_the_data_alone_is_no_new_save(run, out):
    folder = save(TRAINER, run / "checkpoint-1")
    watch = Watch(run, folder.with_name("checkpoint-{step}") / "hf").until({1: DONE})
    (folder / "eval_results.json").write_text("{}")
    for file in folder.glob("*/*.pt"):
        file.chmod(0o400)
    assert len(watch.look(6).jobs) == 1
    assert not Watch(run, folder / "{step}", stored=watch.ledger.stored()).look(4).jobs


def test_every_and_keep_on_each_store(store_url):
    for step in (10, 15, 20, 30):
        upload(TAG, f"{store_url}/run/global_step{step}")
    watch = Watch(f"{store_url}/run", store_url + "/eval/{step:04}/w", every=10, keep=1)
    watch.until({10: REMOVED, 20: REMOVED, 30: DONE})
    assert set(read_tree(f"{store_url}/eval")) == {
        "0030/w/model.safetensors",
        "0030/w/shardmill.json",
    }


def test_keep_removes_only_the_files_of_its_own_records(run, out):
    for step in (1, 2, 3, 4):
        save(TAG, run / f"global_step{step}")
    convert(run / "global_step1", out / "1", format="safetensors")
    write_tree(out, {"0/notes": b"mine", "2/notes": b"mine"})
    before, watch = read_tree(run), Watch(run, out / "{step}", keep=1)
    watch.in_use = {3}
    watch.until({1: DONE, 2: "failed", 3: "waiting", 4: DONE})
    watch.in_use = {4}
    watch.until({1: DONE, 2: "failed", 3: REMOVED, 4: DONE})
    write_tree(out, {"4/scores.json": b"{}"})
    watch.in_use = set()
    save(TAG, run / "global_step5")
    watch.until(lambda: watch.states[4] == REMOVED)
    convert(TAG, out / "5", format="safetensors", overwrite=True)
    save(TAG, run / "global_step6")
    watch.until(lambda: watch.states.get(6) == DONE).look(2)
    whole = {f"{s}/{name}" for s in "156" for name in ("model.safetensors", "shardmill.json")}
    assert set(read_tree(out)) == whole | {"0/notes", "2/notes", "4/scores.json"}
    assert before.items() <= read_tree(run).items()


def test_keep_follows_no_link_out_of_an_output(run, out):
    save(TAG, run / "global_step1")
    options = {"format": "universal", "allow_loader_faults": True}
    watch = Watch(run, out / "{step}", keep=1, **options).until({1: DONE})
    (out / "1/zero").rename(run.with_name("moved"))
    (out / "1/zero").symlink_to(moved := run.with_name("moved"))
    before = read_tree(moved)
    save(TAG, run / "global_step2")
    watch.until({1: REMOVED, 2: DONE})
    assert read_tree(moved) == before != {}


def test_a_watch_that_has_only_the_records_goes_on_where_it_was(run, out):
    for step in (1, 2, 3):
        save(TRAINER, run / f"checkpoint-{step}")
    Watch(run, out / "s{step}", keep=2).until({1: REMOVED, 2: DONE, 3: DONE})
    shutil.rmtree(run / "checkpoint-2")
    save(TRAINER, run / "checkpoint-4")
    again = Watch(run, out / "s{step}", keep=2)
    asyncio.run(again.follower.conversions.adopt_outputs())
    again.until({1: REMOVED, 2: REMOVED, 3: DONE, 4: DONE})
    assert len(again.jobs) == 1 and names(out) == ["s3", "s4"]


def test_a_wrong_run_folder_is_named_until_it_is_right(run, out):
    watch = Watch(run, out / "{step}").look()
    assert "does not exist" in watch.ledger.warnings()[0]
    for name in "ab":
        save(TRAINER, run / name / "checkpoint-1")
    assert "several runs (a, b)" in watch.look().ledger.warnings()[0]
    shutil.rmtree(run / "b")
    assert not watch.until({1: DONE}).ledger.warnings()
    assert "is one checkpoint" in Watch(TAG, out / "{step}").look().ledger.warnings()[0]


def test_an_idle_look_costs_the_same_however_long_the_run(run, out, monkeypatch):
    for step in range(12):
        save(TAG, run / f"global_step{step}")
    watch = Watch(run, out / "{step}").until(dict.fromkeys(range(12), DONE))
    calls = []
    for name in ("stat", "walk", "list_folder"):
        real = getattr(storage, name)
        monkeypatch.setattr(storage, name, lambda at, real=real: calls.append(at) or real(at))
    watch.look(12)
    assert len(calls) <= 12 * 3 and len(set(calls)) == 13


def test_a_store_that_is_away_costs_no_step(run, out, monkeypatch):
    save(TAG, run / "global_step1")
    watch = Watch(run, out / "{step}").look()

    async def refuse(location):
        raise StorageError("access denied")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "list_folder", refuse)
        assert watch.look(2).ledger.warnings() == ["access denied"]
        asyncio.run(Watch(run, out / "{step}").follower.conversions.adopt_outputs())
    assert not watch.until({1: DONE}).ledger.warnings()


@pytest.mark.parametrize("theirs", [None, "mine"])
def test_latest_follows_the_watchs_own_outputs_alone(run, out, theirs):
    write_tree(out, {"latest": theirs.encode()} if theirs else {})
    for step in (10, 20, 30):
        shutil.copytree(TAG, run / f"global_step{step}")
    watch = Watch(run, f"{out}/step{{step}}", format="zero", dp=1, keep=1)
    watch.until({10: REMOVED, 20: REMOVED, 30: DONE})
    assert (out / "latest").read_text() == (theirs or "step30")
