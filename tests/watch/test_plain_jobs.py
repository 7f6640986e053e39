"""`{step}`, the record and `not-ready`, in a single conversion."""

import os
import random

import pytest

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import NotReadyError, ShardmillError, StorageError
from shardmill_workers.pipeline.control import JobControl
from shardmill_workers.step_field import step_at, with_step
from tests.support.checkpoints import convert
from tests.support.files import read_tree, write_tree
from tests.support.jobs import run
from tests.watch.runs import DATA, TAG, TRAINER, names, record, save


def test_the_step_goes_into_the_destination_and_the_record(tmp_path):
    folder = save(TRAINER, tmp_path / "checkpoint-70")
    for file in folder.rglob("*"):
        os.utime(file, (86_400, 86_400))
    result = convert(folder, tmp_path / "eval/step-{step}-{step:04d}", format="hf")
    assert result["folder"] == str(out := tmp_path / "eval/step-70-0070")
    assert [record(out)[key] for key in ("source_location", "step", "saved_at")] == [
        str(folder / "global_step3"),
        70,
        "1970-01-02T00:00:00Z",
    ]


def test_a_source_of_no_step_or_of_another_is_refused(tmp_path):
    convert(TAG, tmp_path / "weights", format="safetensors")
    (tmp_path / "weights/shardmill.json").unlink()
    with pytest.raises(ShardmillError, match="does not say its step"):
        convert(tmp_path / "weights", tmp_path / "{step}", format="torch")
    with pytest.raises(ShardmillError, match="is now of step 3, not of 2"):
        convert(TAG, tmp_path / "2", expected_step=2)
    assert names(tmp_path) == ["weights"]


def test_the_roots_hold_for_what_the_step_leads_to(tmp_path):
    for name in ("root", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "root/3").symlink_to(tmp_path / "outside")
    request = ConvertRequest(
        source=str(TAG), destination=f"{tmp_path}/root/{{step}}", format="torch"
    )
    with pytest.raises(StorageError, match="outside the daemon's roots"):
        run(request, JobControl(roots=(str(TAG.parent), str(tmp_path / "root"))))
    assert names(tmp_path / "outside") == []


def test_a_step_is_read_back_from_its_place():
    chance = random.Random(0)
    for _ in range(500):
        parts = chance.choices(["/", "a", "7", "-", "{step}", "{step:03}", "{x}"], k=5)
        template = "/r/" + "".join(parts) + "{step}/hf"
        place = with_step(template, step := chance.choice([0, 7, 77, 1000, 10**12]))
        assert step_at(template, place) == step_at(template, place + "/file") == step
        assert step_at(template, place + "x") is None


@pytest.mark.parametrize(
    ("origin", "format", "name"),
    [
        (TAG, "universal", "global_step3"),
        (DATA / "z3-fp16-dp2/checkpoint/global_step3", "universal", "global_step3"),
        (DATA / "frameworks/titan-llama-dp2/checkpoint/step-3", "dcp", "step-3"),
        ({"format": "verl", "dp": 2}, "dcp", "global_step_3/actor"),
        ({"format": "dcp", "bundle": True}, "universal", "checkpoint-3"),
        ({"format": "megatron"}, "dcp", ""),
        ({"format": "hf", "max_shard_size": "10KB"}, "torch", "checkpoint-3"),
        ({"format": "torch"}, "safetensors", "checkpoint-3"),
    ],
)
def test_a_file_that_is_missing_or_cut_makes_a_source_not_ready(origin, format, name, tmp_path):
    if isinstance(origin, dict):
        convert(TAG if "dp" in origin else TRAINER, tmp_path / "made", **origin)
        origin = tmp_path / "made"
    files = {n: data for n, data in read_tree(origin).items() if n != "shardmill.json"}
    vital = [n for n in files if not n.endswith((".json", ".txt")) or "index" in n]
    vital = [name for name in vital if "/" in name] or vital  # not what lies beside a checkpoint
    # Stage 3's model files are alike, and Megatron's common.pt is not always saved.
    spare = ("zero_pp_rank_1_mp_rank_00_model_states.pt", "common.pt")
    for victim in (name for name in vital if not name.endswith(spare)):
        for length in (None, 0, 5, len(files[victim]) // 2, len(files[victim]) - 9):
            write_tree(folder := tmp_path / "run" / name, {**files, "README": b""})
            (folder / victim).unlink() if length is None else os.truncate(folder / victim, length)
            with pytest.raises(NotReadyError):
                convert(tmp_path / "run", tmp_path / "out", format=format, dry_run=True)
