"""Each framework's own loader takes another's checkpoint, on other ranks, and trains on."""

import shutil

import pytest

from shardmill_workers.errors import ShardmillError, UnsupportedError
from tests.support.checkpoints import convert, verify
from tests.support.files import read_tree
from tests.support.frameworks import CASES


def assert_resumes(live, verb, case, output, options):
    result = live.judge(verb, case, output, *options.split())
    assert result["ok"], result


def converted(live, name, destination, **options):
    """Return the case's folder."""
    case = CASES[name].folder(live)
    convert(case / "checkpoint", destination, allow_loader_faults=False, **options)
    assert verify(case / "checkpoint", destination)["ok"]
    return case


@pytest.mark.parametrize(
    ("name", "options", "run"),
    [
        ("dcp", {}, "--dp 2"),
        ("verl", {"stage": 3}, "--dp 2 --stage 3"),
        ("dcp-odd", {"format": "zero", "dp": 3}, "--dp 3 --native"),
        ("dcp-odd", {"format": "zero", "dp": 3, "stage": 3}, "--dp 3 --native --stage 3"),
    ],
    ids=str,
)
def test_deepspeed_and_fsdp_resume_each_other(live, name, options, run, tmp_path):
    case = converted(live, name, tmp_path / "out", **options)
    assert_resumes(live, "deepspeed", case, tmp_path / "out", f"{run} --save {tmp_path}/saved")
    convert(tmp_path / "saved", tmp_path / "back", format="dcp")
    ranks = 2 if "--dp 3" in run else 3
    assert_resumes(live, "fsdp", case, tmp_path / "back", f"--dp {ranks} --with-groups")


def test_deepspeed_may_have_more_groups_than_the_source(live, tmp_path):
    case = converted(live, "verl", tmp_path / "first")
    convert(tmp_path / "first", tmp_path / "out")
    assert_resumes(live, "deepspeed", case, tmp_path / "out", "--dp 2 --split-groups")


def test_fsdp1_resumes_too(live, tmp_path):
    case = converted(live, "dcp-tp", tmp_path / "out", format="dcp")
    assert_resumes(live, "fsdp", case, tmp_path / "out", "--dp 3 --fsdp1")


def test_the_judge_notices_lost_moments(live, tmp_path):
    case = converted(live, "dcp", tmp_path / "weights", format="safetensors")
    convert(tmp_path / "weights", tmp_path / "out")
    result = live.judge("deepspeed", case, tmp_path / "out", "--dp", 1)
    assert result["logits"] < 1e-5 < 0.01 < result["losses"]


def test_transformers_loads_an_export(live, tmp_path):
    case = converted(live, "verl", tmp_path / "out", format="safetensors", bundle=True)
    assert_resumes(live, "hf", case, tmp_path / "out", "")


@pytest.mark.parametrize(("name", "run"), [("verl", "--dp 2"), ("dcp-odd", "--dp 3")])
def test_accelerate_resumes_a_bundle(live, name, run, tmp_path):
    case = converted(live, name, tmp_path / "out", format="dcp", bundle=True)
    assert_resumes(live, "accelerate", case, tmp_path / "out", run)


def test_verl_resumes_another_frameworks_run(live, tmp_path):
    case = converted(live, "dcp", tmp_path / "universal")
    convert(tmp_path / "universal", tmp_path / "out", format="verl", dp=4, bundle=True)
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "3"
    assert_resumes(live, "verl", case, tmp_path / "out/global_step_3/actor", "--dp 4")


def test_a_verl_bundle_is_the_whole_run_on_other_ranks(live, tmp_path):
    case, run, out = CASES["verl"].folder(live), tmp_path / "run", tmp_path / "out"
    step = shutil.copytree(case / "checkpoint", run) / "global_step_3"
    shutil.copytree(step / "actor", step / "critic")
    options = {"format": "verl", "bundle": True, "if_needed": True}
    with pytest.raises(ShardmillError, match=r"actor, critic.*--model-key"):
        convert(run, out, dp=2, **options)
    options["model_key"] = "actor"
    assert convert(run, out, dp=3, **options)["folder"] == str(run)
    assert convert(run, out, dp=2, **options)["converted"]
    assert not convert(run, out, dp=2, **options)["converted"]

    for name in ("global_step_3/data.pt", "latest_checkpointed_iteration.txt"):
        assert (out / name).read_bytes() == (run / name).read_bytes()
    actor, critic = (read_tree(out / "global_step_3" / name) for name in ("actor", "critic"))
    assert actor == critic
    assert "huggingface/config.json" in actor
    assert verify(run, out, model_key="critic")["ok"]
    assert_resumes(live, "verl", case, out / "global_step_3/actor", "--dp 2")


def test_verls_flat_moments_are_refused_by_name(live, tmp_path):
    with pytest.raises(UnsupportedError, match=r"optim_world_size_3_rank_0\.pt .*FSDP1"):
        converted(live, "verl-fsdp1", tmp_path / "out", format="verl", dp=2)


@pytest.mark.parametrize(
    ("model", "options", "loader"),
    [
        ([], {"allow_loader_faults": False}, ["--universal"]),
        (["--lora"], {"format": "zero", "dp": 2}, []),
    ],
    ids=["whole", "lora"],
)
def test_a_trainer_run_goes_from_deepspeed_to_fsdp_and_back(live, model, options, loader, tmp_path):
    recorded = live.answer("LOSSES", "run_trainer", tmp_path / "first", *model, ranks=2)
    there, back = tmp_path / "there/checkpoint-3", tmp_path / "back/checkpoint-4"
    convert(tmp_path / "first/checkpoint-3", there, format="dcp", bundle=True)
    assert verify(tmp_path / "first/checkpoint-3", there)["ok"]
    arguments = [tmp_path / "fsdp", "--resume", there, "--fsdp", "--save-at", 4, *model]
    losses = live.answer("LOSSES", "run_trainer", *arguments, ranks=3)
    assert losses == pytest.approx(recorded, abs=1e-5)

    convert(tmp_path / "fsdp/checkpoint-4", back, bundle=True, **options)
    assert verify(tmp_path / "fsdp/checkpoint-4", back)["ok"]
    arguments = [tmp_path / "deepspeed", "--resume", back, *model, *loader]
    losses = live.answer("LOSSES", "run_trainer", *arguments, ranks=2)
    assert losses == pytest.approx(recorded, abs=1e-5)
