"""What must hold for every framework's checkpoints. A new framework adds rows to `CASES`."""

import asyncio
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.errors import DamagedFileError, NotReadyError, ShardmillError
from shardmill_workers.pipeline.runner import JobControl, run_job
from shardmill_workers.transfer import phases, scheduling
from tests.support.checkpoints import (
    assert_same_bits,
    convert,
    inspect,
    read_universal,
    read_weights,
    verify,
    widened,
)
from tests.support.files import read_tree, upload
from tests.support.frameworks import CASES, Case, dcp_tensors, load_dcp, true_tensors
from tests.support.jobs import in_loop, start, stop, until

THOROUGH = [name for name, case in CASES.items() if case.is_thorough]


def for_cases(names):
    marks = {name: [pytest.mark.slow] * CASES[name].is_live for name in names}
    cases = [pytest.param(name, marks=marks[name]) for name in marks]
    return pytest.mark.parametrize("saved", cases, indirect=True)


every_case, every_reader = for_cases(CASES), for_cases(THOROUGH)


@dataclass
class Saved:
    case: Case
    folder: Path

    @property
    def run(self):
        return self.folder / "checkpoint"

    @property
    def step(self):
        return self.folder / self.case.saved

    @property
    def victim(self):
        return min(self.step.glob(self.case.victim))

    @property
    def format(self):
        """The one that holds the most of it."""
        return "dcp" if self.case.has_optimizer else "safetensors"

    @property
    def weights(self):
        return {n: t for (n, state), t in true_tensors(self.folder).items() if state == "fp32"}

    def copy(self, folder):
        return Saved(self.case, shutil.copytree(self.folder, folder / "copy"))

    def assert_true(self, output):
        if self.case.has_optimizer:
            assert_same_bits(dcp_tensors(load_dcp(output)), true_tensors(self.folder))
        else:
            assert_same_bits(read_weights(output), self.weights)


@pytest.fixture
def saved(request):
    case = CASES[request.param]
    return Saved(case, case.folder(request.getfixturevalue("live") if case.is_live else None))


@every_case
def test_every_value_is_the_truth(saved, tmp_path):
    assert convert(saved.run, tmp_path, format=saved.format)["framework"] == saved.case.framework
    saved.assert_true(tmp_path)
    assert verify(saved.run, tmp_path)["ok"]


@every_case
def test_weights_keep_their_names(saved, tmp_path):
    convert(saved.run, tmp_path, format="torch")
    assert_same_bits(read_weights(tmp_path), saved.weights)
    assert verify(saved.run, tmp_path)["ok"]


@for_cases(name for name in CASES if CASES[name].has_optimizer)
def test_universal(saved, tmp_path):
    convert(saved.run, tmp_path / "out")
    left_out = {*saved.case.tied, *inspect(saved.run)["buffers"]}
    expected = {
        k: widened(t) for k, t in true_tensors(saved.folder).items() if k[0] not in left_out
    }
    assert_same_bits(read_universal(tmp_path / "out"), expected)
    assert verify(saved.run, tmp_path / "out")["ok"]


@every_case
def test_inspect_and_verify(saved):
    case, found = saved.case, inspect(saved.run, tensors=True)
    assert (found["framework"], found["complete"]) == (case.framework, True)
    assert (len(found["ranks"]), found["tied"]) == (case.ranks, case.tied)
    shapes = {n: list(t.shape) for n, t in saved.weights.items() if n not in case.tied}
    assert {tensor["name"]: tensor["shape"] for tensor in found["tensors"]} == shapes
    if case.has_optimizer:
        states = {state for _, state in true_tensors(saved.folder)} - {"fp32"}
        assert found["optimizer"]["states"] == sorted(states)
        assert found["optimizer"]["groups"][0]["lr"] > 0
        assert found["step"] == 3
    assert verify(saved.run)["ok"]


def remove(saved):
    saved.victim.unlink()


def cut(saved):
    os.truncate(saved.victim, saved.victim.stat().st_size // 2)


def flip(saved):
    """A bit of a weight, wherever the file has some neighbouring ones."""
    data = bytearray(saved.victim.read_bytes())
    rows = (row for t in saved.weights.values() if t.dim() > 1 for row in t.flatten(0, -2))
    places = (data.find(row[-4:].numpy().tobytes()) for row in rows)
    data[next(place for place in places if place > 0)] ^= 1
    saved.victim.write_bytes(data)


@every_reader
@pytest.mark.parametrize("harm", [remove, cut, flip])
def test_damage_names_the_file(saved, harm, tmp_path):
    copy = saved.copy(tmp_path)
    name = re.escape(
        copy.victim.name[:11] if copy.victim.name[:6] == "shard-" else copy.victim.name
    )
    harm(copy)
    if harm is flip and not saved.case.has_checksums:
        with pytest.raises(ShardmillError, match="different"):
            verify(saved.run, copy.run)
        return
    with pytest.raises(DamagedFileError, match=name) as caught:
        convert(copy.run, tmp_path / "out", format=saved.format)
    assert isinstance(caught.value, NotReadyError) == (harm is not flip)
    assert not (tmp_path / "out").exists()
    with pytest.raises(ShardmillError, match=name):
        verify(copy.run)
    if harm is remove:
        found = inspect(copy.run)
        assert not found["complete"]
        if saved.case.framework == "fsdp":
            assert len(found["ranks"]) >= saved.case.ranks - 1
        assert re.search(name, " ".join(found["missing_files"]))


@every_reader
@pytest.mark.parametrize("harm", [remove, cut])
def test_newest_complete_skips_a_half_saved_step(saved, harm, tmp_path):
    run, below = tmp_path / "run", Path(saved.case.saved).parts[1:] or ("step-3",)
    step = saved.run / below[0] if saved.step != saved.run else saved.run
    for number in "136":
        shutil.copytree(step, run / below[0].replace("3", number))
    newest = run.joinpath(below[0].replace("3", "6"), *below[1:])
    harm(Saved(Case("", "", "", saved.case.victim, 0), newest))
    result = convert(run, tmp_path / "out", format=saved.format, tag="newest-complete")
    assert result["source"] == str(run.joinpath(*below))
    assert any(f"skipped {below[0].replace('3', '6')}" in text for text in result["warnings"])
    saved.assert_true(tmp_path / "out")


@every_reader
def test_if_needed(saved, tmp_path):
    options = {"format": saved.format, "if_needed": True, "overwrite": True}
    assert convert(saved.run, tmp_path / "out", **options)["converted"]
    assert not convert(saved.run, tmp_path / "out", **options)["converted"]
    max((tmp_path / "out").iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert convert(saved.run, tmp_path / "out", **options)["converted"]
    saved.assert_true(tmp_path / "out")


@every_reader
@in_loop
async def test_a_stopped_conversion_resumes(saved, tmp_path, monkeypatch):
    request = ConvertRequest(
        source=str(saved.run), destination=str(tmp_path / "out"), format=saved.format
    )
    run_lanes, begun = phases.run_lanes, []

    async def only_two(*arguments):
        begun.append(None)
        if len(begun) == 3:
            await asyncio.Event().wait()
        return await run_lanes(*arguments)

    monkeypatch.setattr(phases, "run_lanes", only_two)
    monkeypatch.setattr(scheduling, "_MOST_TASK_BYTES", 2048)
    monkeypatch.setattr(scheduling, "_FILE_COST_BYTES", 2 << 20)  # a task for each lane
    job = start(request, InlineEngine(1), control := JobControl())
    await until(lambda: len(begun) > 2, job)
    await stop(job, control)
    assert (await start(request, InlineEngine(1)))["stats"]["skipped_tasks"] in (1, 2)
    saved.assert_true(tmp_path / "out")


@every_reader
def test_from_and_to_a_blob_store(saved, s3_url, tmp_path):
    upload(saved.run, f"{s3_url}/run")
    convert(f"{s3_url}/run", f"{s3_url}/out", format=saved.format)
    assert verify(f"{s3_url}/run", f"{s3_url}/out")["ok"]
    for name, data in read_tree(f"{s3_url}/out").items():
        (tmp_path / name).write_bytes(data)
    saved.assert_true(tmp_path)


@for_cases(["verl"])
def test_the_actor_is_not_taken_for_a_critic_that_is_not_saved_yet(saved, tmp_path):
    for source in (saved.run, saved.step.parent):
        with pytest.raises(ShardmillError):
            convert(source, tmp_path / "out", format="safetensors", model_key="critic")


@for_cases(["titan"])
def test_names_that_transformers_would_not_know_are_pointed_out(saved, tmp_path):
    request = ConvertRequest(source=str(saved.run), destination=str(tmp_path), format="dcp")
    asyncio.run(run_job(request, InlineEngine(), control := JobControl()))
    assert any("torchtitan's names" in warning for warning in control.warnings)
