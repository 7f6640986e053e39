"""tests/data/version-1 holds outputs as the first release wrote them."""

import shutil

import pytest

from shardmill_workers.errors import ShardmillError
from tests.support.checkpoints import DATA, verify


@pytest.mark.parametrize(
    ("source", "name", "weights"),
    [
        ("z2-tied-frozen-buffers/checkpoint", "dcp", "__0_0.distcp"),
        ("z2-tied-frozen-buffers/checkpoint", "torch", "pytorch_model.bin"),
        ("trainer-z2/checkpoint-3", "bundle", "model.safetensors"),
    ],
)
def test_they_verify_until_they_are_damaged(source, name, weights, tmp_path):
    output = shutil.copytree(DATA / "version-1" / name, tmp_path / name)
    assert verify(DATA / source, output)["ok"]
    data = (output / weights).read_bytes()
    middle = len(data) // 2
    (output / weights).write_bytes(data[:middle] + bytes(2000) + data[middle + 2000 :])
    with pytest.raises(ShardmillError):
        verify(DATA / source, output)
