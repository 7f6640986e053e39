"""The checkpoint jobs on every store, and over HTTP."""

import pytest

from tests.support.checkpoints import assert_universal_is_true, convert, inspect, source, verify
from tests.support.daemon import Daemon
from tests.support.files import read_tree, upload, without_history, write_tree

CASE = "z3-tied-frozen-buffers"
TARGETS = [{"format": "zero", "dp": 2}, {"format": "safetensors"}, {"format": "dcp"}]


@pytest.mark.parametrize("options", TARGETS, ids=lambda options: options["format"])
def test_every_store_gives_the_same_bytes(store_url, options, tmp_path):
    run = upload(source(CASE), f"{store_url}/run")
    convert(source(CASE), tmp_path / "local", **options)
    convert(run, tmp_path / "down", **options)
    convert(source(CASE), f"{store_url}/up", **options)
    assert read_tree(f"{store_url}/up") == read_tree(tmp_path / "local")
    down, local = (without_history(read_tree(tmp_path / name)) for name in ("down", "local"))
    assert down == local
    assert not convert(run, f"{store_url}/up", if_needed=True, **options)["converted"]


def test_from_s3_to_azure(s3_url, azure_url):
    convert(upload(source(CASE), f"{s3_url}/run"), f"{azure_url}/out", format="torch")
    assert verify(f"{s3_url}/run", f"{azure_url}/out")["ok"]


def test_the_daemon_converts_from_minio_to_minio(minio_url, tmp_path):
    run, out = upload(source(CASE), f"{minio_url}/run"), f"{minio_url}/run/universal"
    with Daemon(tmp_path, "--root", minio_url) as daemon:
        fields = {"source": run, "destination": out, "allow_loader_faults": True}
        assert daemon.run("convert", **fields).state == "succeeded"
        assert daemon.run("inspect", source=run).result["stage"] == 3
        assert daemon.run("verify", source=run, converted=out).result["ok"]
        converted = read_tree(out)
        write_tree(out, {"zero/embed.weight/exp_avg.pt": converted["zero/embed.weight/fp32.pt"]})
        job = daemon.run("verify", source=run, converted=out)
    assert job.state == "failed"
    assert [found["name"] for found in job.result["different"]] == ["embed.weight/exp_avg"]
    assert read_tree(run)["latest_universal"] == b"universal"
    write_tree(tmp_path / "copy", converted)
    assert_universal_is_true(tmp_path / "copy", CASE)


def test_inspect_tells_the_layout_and_the_size_of_each_output(tmp_path):
    found = inspect(source("z2-dp8-padding"), tensors=True)
    assert (found["stage"], found["dp"], found["step"]) == (2, 8, 3)
    assert [rank["padding"] for rank in found["ranks"]] == [0, 0, 0, 0, 2, 4, 4, 4]
    assert sum(rank["elements"] for rank in found["ranks"]) == found["parameters"]
    assert len(found["tensors"]) == found["tensor_count"]
    for format, size in found["outputs"].items():
        out = tmp_path / format
        convert(found["source"], out, format=format, dp=8 if format == "zero" else None)
        assert sum(len(d) for n, d in read_tree(out).items() if n != "shardmill.json") == size
    found = inspect(source("z2-tied-frozen-buffers"))
    assert found["tied"] == {"head.weight": "embed.weight"}
    assert "blocks.0.calls" in found["buffers"] and "blocks.0.mlp.0.bias" in found["frozen"]
