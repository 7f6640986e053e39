"""A conversion replaces only an earlier output, and knows when its bundle is out of date."""

import shutil

import pytest

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import DATA, convert, copy_of, source, verify
from tests.support.files import read_tree, write_tree
from tests.support.jobs import shardmill

PLAIN = source("z2-plain-dp3")
GPT2 = source("gpt2-z3-dp2")
MEGATRON = DATA / "frameworks/megatron-0.13-llama-dp2-tp2/checkpoint"
TRAINER = DATA / "trainer-z2/checkpoint-3"
LORA = DATA / "trainer-z3-lora/checkpoint-3"
FORMATS = [
    {"format": "universal"},
    {"format": "safetensors", "max_shard_size": "2KB"},
    {"format": "zero", "dp": 4},
    {"format": "zero", "dp": 2, "bundle": True},
    {"format": "dcp"},
    {"format": "torch"},
]


@pytest.fixture(params=["local", "s3"])
def out(request, tmp_path):
    return f"{tmp_path if request.param == 'local' else request.getfixturevalue('s3_url')}/out"


def test_each_format_replaces_the_one_before_and_nothing_else(out, tmp_path):
    mine = {"README.md": b"# Model", ".git/HEAD": b"ref"}
    mine |= {f"other/run/{name}": data for name, data in read_tree(PLAIN).items()}
    write_tree(out, mine)
    for number, options in enumerate(FORMATS):
        convert(PLAIN, out, overwrite=True, **options)
        convert(PLAIN, fresh := tmp_path / str(number) / "out", **options)
        assert read_tree(out) == mine | read_tree(fresh)


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        ("model.safetensors", {"format": "torch"}),
        ("model.safetensors", {"format": "safetensors", "max_shard_size": "2KB"}),
        ("adapter_config.json", {"format": "safetensors"}),
        ("bf16_zero_pp_rank_5_mp_rank_00_optim_states.pt", {"format": "zero", "dp": 2}),
        ("zero/head.weight/sum.pt", {}),
        ("global_step9/mp_rank_00_model_states.pt", {"format": "zero", "dp": 2, "bundle": True}),
    ],
)
def test_what_would_load_with_the_output_is_refused(theirs, options, tmp_path):
    write_tree(tmp_path, {theirs: b"theirs"})
    with pytest.raises(ShardmillError, match=f"holds {theirs}"):
        convert(PLAIN, tmp_path, overwrite=True, **options)
    assert read_tree(tmp_path) == {theirs: b"theirs"}


def test_a_drop_in_keeps_the_trainers_own_weights(tmp_path):
    run = shutil.copytree(TRAINER, tmp_path / "run")
    done = shardmill("zero_to_fp32", run, run)
    assert done.returncode == 1 and "holds model.safetensors" in done.stderr
    assert read_tree(run) == read_tree(TRAINER)


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    record = b'{"version": 1, "options": {}, "result": {}, "files": {"../mine": 4, "in/mine": 4}}'
    write_tree(tmp_path, {"mine": b"mine", "out/shardmill.json": record})
    (tmp_path / "out/in").symlink_to(tmp_path)
    convert(PLAIN, tmp_path / "out", format="safetensors", overwrite=True)
    assert (tmp_path / "mine").read_bytes() == b"mine"


def test_an_overwrite_from_a_damaged_source_keeps_the_old_output(out, tmp_path):
    convert(PLAIN, out, format="safetensors")
    before, tag = read_tree(out), copy_of("z2-plain-dp3", tmp_path)
    for path in tag.glob("*optim_states.pt"):
        path.write_bytes(path.read_bytes().replace(before["model.safetensors"][-8:], bytes(8)))
    with pytest.raises(ShardmillError, match="CRC"):
        convert(tag, out, format="safetensors", overwrite=True)
    assert read_tree(out) == before


def test_a_dry_run_prints_what_would_change(tmp_path):
    convert(PLAIN, out := tmp_path / "out", format="torch")
    before = read_tree(tmp_path)
    done = shardmill("convert", PLAIN, out, "--format=zero", "--dp=4", "--overwrite", "--dry-run")
    lines = done.stdout.splitlines()
    assert f"would remove {out}/pytorch_model.bin" in lines
    assert {f"would write {out}/mp_rank_00_model_states.pt", "step: 3", "files: 6"} <= set(lines)
    assert "global batch" in done.stderr
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("changed", ["run", "out"])
def test_a_changed_side_file_is_noticed(changed, tmp_path):
    run, options = shutil.copytree(TRAINER, tmp_path / "run"), {"format": "zero", "dp": 3}
    options |= {"bundle": True, "if_needed": True, "overwrite": True}
    convert(run, out := tmp_path / "out", **options)
    assert not convert(run, out, **options)["converted"] and verify(run, out)["ok"]
    state = tmp_path / changed / "trainer_state.json"
    state.write_text(state.read_text().replace('"global_step": 3', '"global_step": 8'))
    with pytest.raises(ShardmillError, match=r"different: trainer_state\.json"):
        verify(run, out)
    assert convert(run, out, **options)["converted"] and verify(run, out)["ok"]
    (out / "scheduler.pt").unlink()
    with pytest.raises(ShardmillError, match=r"scheduler\.pt"):
        verify(run, out)


@pytest.mark.parametrize("options", [{"format": "safetensors"}, {"format": "zero", "dp": 3}])
def test_a_bundle_leaves_out_no_broken_link(options, tmp_path):
    run = shutil.copytree(TRAINER, tmp_path / "run")
    (run / "tokenizer.json").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ShardmillError, match=r"tokenizer\.json"):
        convert(run, tmp_path / "out", bundle=True, **options)


@pytest.mark.parametrize(
    ("name", "origin", "options", "is_outdated"),
    [
        ("bundle", TRAINER, {"bundle": True, "dtype": "bf16"}, True),  # its config says float32
        ("adapter", LORA, {"trainable_only": True}, False),
        ("both", LORA, {"bundle": True}, True),  # a file of it passes for a whole model
    ],
)
def test_the_first_releases_exports_are_still_known(name, origin, options, is_outdated, tmp_path):
    shutil.copytree(DATA / "records/exports" / name, old := tmp_path / "old")
    options = options | {"format": "safetensors", "if_needed": True}
    assert verify(origin, old)["ok"]
    assert not convert(origin, old, **options)["converted"]
    assert convert(origin, old, overwrite=True, **options)["converted"] == is_outdated
    convert(origin, tmp_path / "new", **options)
    assert read_tree(old).keys() == read_tree(tmp_path / "new").keys()
    assert verify(origin, old)["ok"]


@pytest.mark.parametrize(
    ("origin", "options", "saved"),
    [
        (MEGATRON, {"format": "megatron"}, "iter_0005000/common.pt"),
        (GPT2, {"format": "verl", "dp": 2, "bundle": True}, "global_step_5000/actor/extra.pt"),
    ],
    ids=["megatron", "verl"],
)
def test_a_run_that_has_trained_on_in_the_output_is_not_set_back(tmp_path, origin, options, saved):
    for _ in range(2):
        convert(origin, out := tmp_path / "out", overwrite=True, **options)
    write_tree(out, {saved: b"weeks", "latest_checkpointed_iteration.txt": b"5000"})
    before = read_tree(out)
    with pytest.raises(ShardmillError, match=f"holds {saved}"):
        convert(origin, out, overwrite=True, if_needed=True, **options)
    assert read_tree(out) == before
