"""From stage 3 on many ranks, on a blob store, where every request counts."""

from dataclasses import replace

import pytest

from shardmill_workers.errors import DamagedFileError
from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage.blob import BlobStore
from shardmill_workers.transfer import lanes, scheduling
from tests.support import services
from tests.support.checkpoints import convert
from tests.support.files import read_tree, upload, without_history, write_tree
from tests.support.proxy import proxy
from tests.support.synthetic import random_state, write_zero

RANKS = 24
SHAPES = {f"layer{n}": (RANKS, 840 + n if n % 2 else 1) for n in range(48)}
"""2 MB of weights, whose pieces have 3.5 kB or next to nothing."""


@pytest.fixture(scope="module")
def tag(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "tag"
    return write_zero(folder, random_state(SHAPES), [list(SHAPES)], RANKS, stage=3)


@pytest.fixture
def source(tag, gcs_url, monkeypatch):
    """All sizes are cut down to this model's."""
    small = replace(BlobStore.traits, window_bytes=64 * KIB, gap_bytes=32 * KIB)
    monkeypatch.setattr(BlobStore, "traits", small)
    for module in (lanes, scheduling):
        monkeypatch.setattr(module, "GATHER_BYTES", MIB)
    monkeypatch.setattr(scheduling, "_DEAR_REQUEST_BYTES", small.gap_bytes)
    monkeypatch.setattr(scheduling, "ONE_REQUEST_BYTES", MIB)
    return upload(tag, f"{gcs_url}/tag")


@pytest.mark.parametrize("is_local", [False, True], ids=["to the store", "to a disk"])
@pytest.mark.parametrize(
    ("options", "copies", "passes"),
    [
        ({"format": "safetensors"}, 1, 2),
        ({"format": "torch", "dtype": "bf16"}, 1, 2),
        ({"format": "zero", "stage": 2, "dp": 2}, 4, 8),
    ],
    ids=["safetensors", "bf16", "stage 2"],
)
def test_one_read_brings_a_ranks_pieces_of_many_tensors(
    gcs_service, gcs_url, tag, source, tmp_path, options, copies, passes, is_local
):
    """Window by window, it would take a read for each piece of 24 tensors."""
    convert(tag, tmp_path / "right/out", **options)
    out = f"{tmp_path if is_local else gcs_url}/out"
    with proxy(gcs_service.port) as running:  # noqa: SIM117
        with services.environment(gcs_service.variables(running.port)):
            result = convert(source, out, **options)
    assert without_history(read_tree(out)) == without_history(read_tree(tmp_path / "right/out"))
    reads = [line for line in running.requests if "GET" in line and "optim" in line]
    planning, slack = 3, 1
    assert len(reads) <= (planning + passes + slack) * RANKS
    assert result["stats"]["bytes_read"] < copies * 2.1e6 + MIB


def test_damage_is_found(gcs_url, source):
    name = "zero_pp_rank_11_mp_rank_00_optim_states.pt"
    data = bytearray(read_tree(source)[name])
    data[-20_000] ^= 1  # the weights come last
    write_tree(source, {name: bytes(data)})
    with pytest.raises(DamagedFileError, match=f"{name} is damaged"):
        convert(source, f"{gcs_url}/out", format="safetensors")
