"""A live DeepSpeed engine loads the outputs, is compared with the truth, and trains on."""

import json

import pytest

from tests.support.checkpoints import DATA, convert, source


def flags(sizes):
    return [part for name, size in sizes.items() for part in (f"--{name}", size)]


def assert_resumed(result):
    assert result["wrong"] == []
    assert result["ok"]
    assert result["losses"] == pytest.approx(result["expected_losses"], rel=0.01)  # bf16 rounds


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("z1-fp32-dp2", {"dp": 3}),
        ("z1-bf16opt-dp3", {"dp": 2}),
        ("z2-bf16-dp3-groups", {"dp": 2}),
        ("z3-fp16-dp2", {"dp": 3}),
        ("z2-plain-dp3", {"dp": 2, "stage": 3}),
        ("gpt2-z3-dp2", {"dp": 3, "stage": 1}),
        ("llama-z2-tp2-dp2", {"dp": 2, "tp": 1}),
        ("llama-z3-tp2-dp2", {"dp": 1, "tp": 2, "stage": 2}),
        ("pp2-dp2-tied", {"dp": 1, "pp": 3}),
        ("autoep-z2-ep2", {"dp": 2, "ep": 1}),
    ],
    ids=str,
)
def test_universal(live, case, sizes, tmp_path):
    convert(source(case), tmp_path / "out")
    assert_resumed(live.resume(DATA / case, tmp_path / "out", *flags(sizes)))


def test_bare_universal(live, tmp_path):
    convert(source("z2-plain-dp3"), tmp_path / "out", bare=True)
    assert_resumed(live.resume(DATA / "z2-plain-dp3", tmp_path / "out", "--stage", 3, "--dp", 2))


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("z1-bf16opt-dp3", {"dp": 2}),
        ("z2-tied-frozen-buffers", {"dp": 2, "stage": 3}),
        ("z3-tied-frozen-buffers", {"dp": 2}),
        ("z3-tied-frozen-buffers", {"dp": 2, "stage": 2}),
        ("z2-round-robin", {"dp": 2}),
        ("z2-param-alignment", {"dp": 2}),
        ("z2-dp8-padding", {"dp": 6}),
        ("z2-sgd", {"dp": 3}),
        ("z2-muon", {"dp": 3}),
        ("z2-elastic", {"dp": 2}),
        ("z3-adagrad", {"dp": 3}),
        ("z3-subgroups-groups", {"dp": 2}),
        ("z2-fp16-dp5", {"dp": 2, "stage": 3}),
        ("moe-z2-ep2", {"dp": 2}),
        ("autoep-z2-ep2", {"dp": 2}),
        ("autoep-z3-ep2", {"dp": 2}),
        ("pp2-dp2-tied", {"dp": 1}),
        ("llama-z2-tp2-frozen", {"dp": 2}),
    ],
    ids=str,
)
def test_native_reshard(live, case, sizes, tmp_path):
    convert(source(case), tmp_path / "out", format="zero", **sizes)
    assert_resumed(live.resume(DATA / case, tmp_path / "out", "--native", *flags(sizes)))


def test_native_reshard_of_a_universal_checkpoint(live, tmp_path):
    case = "z3-tied-frozen-buffers"
    convert(source(case), tmp_path / "universal")
    convert(tmp_path / "universal", tmp_path / "out", format="zero", dp=2)
    assert_resumed(live.resume(DATA / case, tmp_path / "out", "--native", "--dp", 2))


@pytest.mark.parametrize(
    ("case", "options", "trainer_flags"),
    [
        ("trainer-z2", {}, ["--stage", 2, "--universal"]),
        ("trainer-z3-lora", {"format": "zero", "dp": 3}, ["--stage", 3, "--lora"]),
    ],
    ids=["universal", "zero"],
)
def test_the_trainer_resumes_a_bundle(live, case, options, trainer_flags, tmp_path):
    bundle = tmp_path / "checkpoint-3"
    convert(DATA / case / "checkpoint-3", bundle, bundle=True, **options)
    arguments = [tmp_path / "run", "--resume", bundle, *trainer_flags]
    losses = live.answer("LOSSES", "run_trainer", *arguments, ranks=3)
    recorded = json.loads((DATA / case / "case.json").read_text())["losses"]
    assert losses == pytest.approx(recorded, abs=1e-5)
