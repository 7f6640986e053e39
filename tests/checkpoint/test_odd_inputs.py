"""Sound but unusual checkpoints, and how `verify` measures a difference."""

import zipfile

import boto3
import pytest
import torch
from safetensors.torch import save_file

from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats import pickle_reader
from tests.support.checkpoints import convert, copy_of, inspect, rewrite, source, verify
from tests.support.files import upload
from tests.support.jobs import shardmill

MODEL = "mp_rank_00_model_states.pt"


def with_frozen(folder, tensors):
    def add(states):
        for key, tensor in tensors.items():
            states["module"][key] = states["frozen_param_fragments"][key] = tensor
            states["frozen_param_shapes"][key] = tensor.shape

    rewrite((tag := copy_of("z2-tied-frozen-buffers", folder)) / MODEL, add)
    return tag


def test_every_8_bit_float_and_a_transposed_matrix_are_carried_over(tmp_path):
    bits = torch.arange(1, 65, dtype=torch.uint8)
    names = [name for name in dir(torch) if name.startswith("float8_")]
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in names}
    tensors["transposed"] = torch.rand(1700, 1500).t()
    convert(with_frozen(tmp_path, tensors), tmp_path / "out", format="torch")
    found = torch.load(tmp_path / "out/pytorch_model.bin")
    assert torch.equal(found["transposed"], tensors["transposed"])
    assert len(names) >= 5
    for name in names:
        assert found[name].dtype == tensors[name].dtype
        assert torch.equal(found[name].view(torch.uint8), bits)


def test_a_pickle_of_tiny_objects_is_refused_by_the_memory_that_it_would_take(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(pickle_reader, "MOST_MEMORY", 16 << 20)
    tag, sound = copy_of("z2-plain-dp3", tmp_path), source("z2-plain-dp3") / "global_step3" / MODEL
    with zipfile.ZipFile(sound) as old, zipfile.ZipFile(tag / MODEL, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("data.pkl"):  # one more key, with a list of many empty lists
                data = data[:-1] + b"X\4\0\0\0junk]" + (b"(" + b"]" * 1024 + b"e") * 256 + b"s."
            new.writestr(name, data)
    with pytest.raises(ShardmillError, match=rf"{MODEL}.*16 MiB"):
        inspect(tag)


def test_a_backtracking_pattern_does_not_hang(tmp_path):
    (patterns := tmp_path / "patterns.json").write_text(
        '{"tp_replicated_parameter_patterns": ["(.*)*!"]}'
    )
    with pytest.raises(ShardmillError, match="pattern"):
        convert(source("llama-z2-tp2-dp2"), tmp_path / "out", tp_patterns=str(patterns))


def test_control_characters_in_keys_are_named(s3_url):
    upload(source("z2-plain-dp3"), f"{s3_url}/run")
    bucket = s3_url.removeprefix("s3://")
    boto3.Session().client("s3").put_object(Bucket=bucket, Key="run/notes\x7f.txt", Body=b"x")
    with pytest.raises(ShardmillError, match=r"notes.*control character"):
        inspect(f"{s3_url}/run")
    with pytest.raises(ShardmillError):
        inspect(f"{s3_url}/run\x01")


def test_a_tensors_name_cannot_forge_a_row(tmp_path):
    name = "odd\nforged.weight"
    save_file({name: torch.full((2,), torch.nan)}, file := tmp_path / "model.safetensors")
    for command in (["inspect", file, "--tensors"], ["verify", file]):
        rows = shardmill(*command).stdout.splitlines()
        assert [row for row in rows if "forged" in row]
        assert not [row for row in rows if row.lstrip().startswith("forged")]


@pytest.mark.parametrize(
    ("tolerance", "is_close"),
    [
        ({}, False),
        ({"atol": 0.25}, True),
        ({"atol": 0.2}, False),
        ({"rtol": 0.125}, True),
        ({"rtol": 0.1}, False),
        ({"atol": 0.1, "rtol": 0.04}, True),
    ],
    ids=str,
)
def test_verify_measures_a_difference_and_takes_a_tolerance(tolerance, is_close, tmp_path):
    first, second = tmp_path / "a.safetensors", tmp_path / "b.pt"
    save_file({"w": torch.tensor([1.0, 4.0, 0.0]), "same": torch.ones(2)}, first)
    torch.save({"w": torch.tensor([1.125, 4.25, 0.0]), "same": torch.ones(2)}, second)
    if is_close:
        (row,) = verify(first, second, **tolerance)["within_tolerance"]
    else:
        with pytest.raises(ShardmillError, match=r"different: w$") as caught:
            verify(first, second, **tolerance)
        (row,) = caught.value.result["different"]
    assert (row["name"], row["absolute"], row["relative"]) == ("w", 0.25, 0.125)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_no_tolerance_covers_what_is_not_finite(value, tmp_path):
    save_file({"w": torch.ones(2)}, first := tmp_path / "a.safetensors")
    save_file({"w": torch.tensor([1, value])}, second := tmp_path / "b.safetensors")
    with pytest.raises(ShardmillError, match="different: w"):
        verify(first, second, atol=1e30, rtol=1e30)
