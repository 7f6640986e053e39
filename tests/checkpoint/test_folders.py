"""Finding the source in folders as frameworks leave them, and what appears beside the output."""

import json
import shutil

import pytest

from shardmill_workers.errors import ShardmillError, UsageError
from tests.support.checkpoints import DATA, convert, copy_of, inspect, rewrite, source
from tests.support.files import read_tree
from tests.support.jobs import shardmill

CASE = "z2-plain-dp3"


@pytest.fixture
def tag(tmp_path):
    return copy_of(CASE, tmp_path)


@pytest.mark.parametrize(
    "saved",
    [b"global_step3\n", b"\xef\xbb\xbfglobal_step3\r\n", "global_step3".encode("utf-16")],
)
def test_latest_as_people_save_it(tag, saved):
    shutil.copytree(tag, tag.parent / "global_step1")
    (tag.parent / "latest").write_bytes(saved)
    assert inspect(tag.parent)["source"] == str(tag)


@pytest.mark.parametrize("latest", [None, "global_step9", "../..", ""])
def test_a_single_tag_needs_no_latest_but_several_are_listed(tag, latest):
    pointer = tag.parent / "latest"
    pointer.unlink() if latest is None else pointer.write_text(latest)
    found = inspect(tag.parent)
    assert (found["source"], bool(found["warnings"])) == (str(tag), latest is not None)
    other = shutil.copytree(tag, tag.parent / "global_step10")
    with pytest.raises(ShardmillError, match=r"global_step10, global_step3.*--tag"):
        inspect(tag.parent)
    assert inspect(tag.parent, tag="global_step10")["source"] == str(other)


@pytest.mark.parametrize(
    ("folder", "name", "extra"),
    [
        ("epoch=1.ckpt", "checkpoint", "zero_to_fp32.py"),
        ("state", "pytorch_model", "scheduler.bin"),
    ],
    ids=["Lightning", "Accelerate"],
)
def test_a_bundle_keeps_the_frameworks_layout(folder, name, extra, tmp_path):
    shutil.copytree(source(CASE) / "global_step3", tmp_path / folder / name)
    (tmp_path / folder / "latest").write_text(name)
    (tmp_path / folder / extra).write_text("theirs")
    convert(tmp_path / folder, tmp_path / "out", format="zero", dp=2, bundle=True)
    files = read_tree(tmp_path / "out")
    assert (files["latest"], files[extra]) == (name.encode(), b"theirs")
    assert f"{name}/mp_rank_00_model_states.pt" in files
    assert not (tmp_path / "latest").exists()


def test_newest_complete_names_what_it_skipped(tmp_path):
    for step in (3, 20, 100, 200):
        folder = shutil.copytree(DATA / "trainer-z2/checkpoint-3", tmp_path / f"checkpoint-{step}")
        tag = (folder / "global_step3").rename(folder / f"global_step{step}")
        (folder / "latest").write_text(tag.name)
        shard = next(tag.glob("*rank_1_*optim_states.pt"))
        if step == 100:
            shard.write_bytes(shard.read_bytes()[:-100])
        if step == 200:
            shard.unlink()
    found = inspect(tmp_path, tag="newest-complete")
    assert found["source"] == str(tmp_path / "checkpoint-20/global_step20")
    assert [warning.split("/")[0] for warning in found["warnings"]] == [
        "skipped checkpoint-200",
        "skipped checkpoint-100",
    ]


@pytest.mark.parametrize("destination", ["run", "run/global_step3", "run/global_step3/in", "link"])
def test_a_destination_that_overlaps_the_source_is_refused(tag, destination, tmp_path):
    (tmp_path / "link").symlink_to(tag)
    before = read_tree(tag.parent)
    with pytest.raises(ShardmillError, match="overlaps the source"):
        convert(tag.parent, tmp_path / destination, overwrite=True)
    assert read_tree(tag.parent) == before


def test_latest_moves_only_when_asked(tag):
    run, options = tag.parent, {"format": "zero", "dp": 2}
    (warning,) = convert(run, run / "two", **options)["warnings"]
    assert "--set-latest" in warning
    assert (run / "latest").read_text() == "global_step3"
    with pytest.raises(ShardmillError, match="--overwrite"):
        convert(run, run / "two", **options)
    convert(run, run / "two", **options, overwrite=True, set_latest=True)
    assert (run / "latest").read_text() == "two"


def test_a_requeued_job_can_always_run_the_same_line(tag):
    run = tag.parent

    def folder_to_load(dp, *flags):
        arguments = ["--format", "zero", "--dp", dp, "--if-needed", *flags]
        done = shardmill("convert", run, run / f"dp{dp}", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout, "Nothing to convert" not in done.stderr

    assert folder_to_load(3) == (f"{tag}\n", False)
    assert folder_to_load(2) == (f"{run}/dp2\n", True)
    assert folder_to_load(2) == (f"{run}/dp2\n", False)
    assert folder_to_load(1, "--set-latest") == (f"{run}/dp1\n", True)
    assert folder_to_load(1, "--set-latest") == (f"{run}/dp1\n", False)


def test_if_needed_trusts_no_output_of_other_data_or_with_files_gone(tmp_path):
    out = tmp_path / "out"
    convert(source(CASE), out)
    assert not convert(source(CASE), out, if_needed=True)["converted"]
    for case, options in (("z2-sgd", {}), (CASE, {"bare": True})):
        with pytest.raises(ShardmillError, match="--overwrite"):
            convert(source(case), out, if_needed=True, **options)
    next(out.glob("zero/*/exp_avg.pt")).unlink()
    assert convert(source(CASE), out, if_needed=True, overwrite=True)["converted"]


def test_a_version_1_record_still_opens(tmp_path):
    convert(source(CASE), tmp_path, format="safetensors", trainable_only=True)
    shutil.copy(DATA / "records/version-1.json", tmp_path / "shardmill.json")
    again = convert(
        source(CASE), tmp_path, format="safetensors", trainable_only=True, if_needed=True
    )
    assert not again["converted"]
    (tmp_path / "shardmill.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(ShardmillError, match="newer shardmill"):
        convert(source(CASE), tmp_path, format="safetensors", if_needed=True)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "zero"},
        {"dp": 2},
        {"format": "zero", "dp": 0},
        {"format": "zero", "dp": 2, "dtype": "bf16"},
        {"format": "dcp", "dp": 2},
        {"format": "safetensors", "max_shard_size": "big"},
    ],
    ids=str,
)
def test_options_that_do_not_go_together(options, tmp_path):
    with pytest.raises(UsageError):
        convert(source(CASE), tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        ("pp2-dp2-tied", {"dp": 2, "stage": 2}, "pipeline"),
        ("moe-z2-ep2", {"dp": 3}, "multiple of the expert-parallel size"),
        ("moe-z2-ep2", {"dp": 2, "stage": 3}, "MoE layer"),
        ("z2-elastic", {"dp": 2, "stage": 3}, "elastic"),
    ],
)
def test_reshards_that_cannot_be_right_are_refused(case, options, reason, tmp_path):
    with pytest.raises(ShardmillError, match=reason):
        convert(source(case), tmp_path / "out", format="zero", **options)
    assert not any(tmp_path.iterdir())


def test_the_global_batch_is_kept_or_its_loss_is_warned_of(tmp_path):
    result = convert(source(CASE), tmp_path / "a", format="zero", dp=2)
    assert result["batch"] == {"global": 6, "micro": 1, "accumulation": 3}
    result = convert(tmp_path / "a", tmp_path / "b/b", format="zero", dp=4)
    assert result["batch"] is None
    assert any("global batch of 6 on 4 ranks" in warning for warning in result["warnings"])


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("z2-plain-dp3", None),
        ("z2-dp8-padding", "only padding"),
        ("z3-adagrad", "exp_avg.pt"),
        ("z2-muon", "Muon"),
    ],
)
def test_loud_faults_of_the_universal_loader_are_warned_of(case, fault, tmp_path):
    warnings = convert(source(case), tmp_path / "out", allow_loader_faults=False)["warnings"]
    assert any(fault in w and "--format zero" in w for w in warnings) if fault else not warnings


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("z2-tied-frozen-buffers", "frozen"),
        ("z3-subgroups-groups", "learning rate"),
        ("z2-round-robin", "round_robin_gradients"),
        ("moe-z2-ep2", "experts"),
    ],
)
def test_its_silent_faults_are_refused(case, fault, tmp_path):
    with pytest.raises(ShardmillError, match=f"{fault}.*--format zero --dp N"):
        convert(source(case), tmp_path / "out", allow_loader_faults=False)
    assert fault in convert(source(case), tmp_path / "out", allow_loader_faults=True)["warnings"][0]


def test_the_drop_in_refuses_them_too(tmp_path):
    tag = source("z2-round-robin") / "global_step3"
    line = ("ds_to_universal", "--input_folder", tag, "--output_folder", tmp_path / "out")
    assert "--format zero" in shardmill(*line).stderr and not any(tmp_path.iterdir())
    assert shardmill(*line, "--allow-loader-faults").returncode == 0


def test_newest_complete_follows_a_roll_back(tag):
    run, options = tag.parent, {"tag": "newest-complete", "if_needed": True, "overwrite": True}
    later = shutil.copytree(tag, run / "global_step6")
    rewrite(later / "mp_rank_00_model_states.pt", lambda tree: tree.update(global_steps=6))
    assert convert(run, run / "dp2", format="zero", dp=2, **options)["step"] == 6
    shutil.rmtree(later)
    assert convert(run, run / "dp2", format="zero", dp=2, **options)["step"] == 3
    assert inspect(run / "dp2")["step"] == 3
