"""Each framework's own loader takes another's checkpoint, on other ranks, and trains on."""

import json

import pytest

from tests.support.checkpoints import DATA, convert, verify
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
        ("dcp-tp", {"format": "zero", "dp": 3}, "--dp 3 --native"),
        ("dcp-odd", {"format": "zero", "dp": 3, "stage": 3}, "--dp 3 --native --stage 3"),
        ("dcp-odd", {"format": "zero", "dp": 3}, "--dp 3 --native"),
    ],
    ids=str,
)
def test_deepspeed_resumes_fsdp(live, name, options, run, tmp_path):
    case = converted(live, name, tmp_path / "out", **options)
    assert_resumes(live, "deepspeed", case, tmp_path / "out", run)


@pytest.mark.parametrize("name", ["verl", "dcp-odd"])
def test_fsdp_resumes_what_went_through_deepspeed(live, name, tmp_path):
    case = converted(live, name, tmp_path / "zero", format="zero", dp=5, stage=3)
    convert(tmp_path / "zero", tmp_path / "out", format="dcp")
    assert_resumes(live, "fsdp", case, tmp_path / "out", "--dp 2 --with-groups")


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


@pytest.mark.parametrize(("name", "dp"), [("verl", 2), ("dcp", 4)])
def test_verl_resumes_on_other_ranks(live, name, dp, tmp_path):
    case = converted(live, name, tmp_path / "out", format="verl", dp=dp)
    assert_resumes(live, "verl", case, tmp_path / "out", f"--dp {dp}")


def test_a_trainer_run_goes_from_deepspeed_to_fsdp_and_back(live, tmp_path):
    recorded = json.loads((DATA / "trainer-z2/case.json").read_text())["losses"]
    there, back = tmp_path / "there/checkpoint-3", tmp_path / "back/checkpoint-4"
    convert(DATA / "trainer-z2/checkpoint-3", there, format="dcp", bundle=True)
    arguments = [tmp_path / "fsdp", "--resume", there, "--fsdp", "--save-at", 4]
    losses = live.answer("LOSSES", "run_trainer", *arguments, ranks=3)
    assert losses == pytest.approx(recorded, abs=1e-5)

    convert(tmp_path / "fsdp/checkpoint-4", back, bundle=True, allow_loader_faults=False)
    arguments = [tmp_path / "deepspeed", "--resume", back, "--universal"]
    losses = live.answer("LOSSES", "run_trainer", *arguments, ranks=2)
    assert losses == pytest.approx(recorded, abs=1e-5)
