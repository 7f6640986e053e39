"""DCP folders with unusual chunks and nesting, damaged ones, and crafted ones."""

import copy
import io
import os
import pickle
import random
import shutil
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

from shardmill_workers.checkpoint.containers import dcp_table
from shardmill_workers.errors import DamagedFileError, NotReadyError, ShardmillError
from tests.support.checkpoints import assert_same_bits, convert, inspect, read_weights, verify
from tests.support.files import upload
from tests.support.frameworks import CASES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write_chunks(folder, tensors, ranks, axis=0, stored=torch.clone):
    """Rank by rank, as FSDP cuts them. `stored` gives a chunk's layout in memory."""
    folder.mkdir()
    items, places = {}, {}
    for name, tensor in tensors.items():
        properties, start = described.TensorProperties(dtype=tensor.dtype), 0
        item = items[name] = described.TensorStorageMetadata(properties, tensor.shape, [])
        for rank, chunk in enumerate(tensor.chunk(ranks, axis)):
            offsets = torch.Size(start * (i == axis) for i in range(tensor.dim()))
            torch.save(stored(chunk.contiguous()), stream := io.BytesIO())
            with open(folder / f"__{rank}_0.distcp", "ab") as file:
                place = _StorageInfo(
                    f"__{rank}_0.distcp", file.tell(), file.write(stream.getvalue())
                )
            places[described.MetadataIndex(name, offsets, rank)] = place
            item.chunks.append(described.ChunkStorageMetadata(offsets, chunk.shape))
            start += chunk.shape[axis]
    (folder / ".metadata").write_bytes(pickle.dumps(described.Metadata(items, None, places)))
    return folder


def exported(source, folder, **options):
    convert(source, folder / "out", format="safetensors", overwrite=True, **options)
    return read_weights(folder / "out")


LAYOUTS = {
    "plain": torch.clone,
    "channels last": lambda chunk: chunk.clone(memory_format=torch.channels_last),
    "transposed": lambda chunk: chunk.transpose(0, 3).contiguous().transpose(0, 3),
    "in a larger storage": lambda chunk: torch.stack([chunk + 1, chunk])[1],
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_of_any_size_and_layout(layout, axis, tmp_path):
    torch.manual_seed(0)
    shapes = {"small": (7, 5, 3, 2), "twin": (7, 5, 2, 3), "large": (301, 200, 5, 4)}
    tensors = {name: torch.rand(shape) for name, shape in shapes.items()}
    source = write_chunks(tmp_path / "dcp", tensors, 3, axis, LAYOUTS[layout])
    assert_same_bits(exported(source, tmp_path), tensors)
    assert verify(source, tmp_path / "out")["ok"]

    data = bytearray((victim := source / "__1_0.distcp").read_bytes())
    data[len(data) // 3] ^= 1
    victim.write_bytes(data)
    with pytest.raises(DamagedFileError, match=r"__1_0\.distcp is damaged"):
        exported(source, tmp_path)
    with pytest.raises(ShardmillError, match=r"__1_0\.distcp"):
        verify(source)


def test_neighbouring_chunks_share_a_request(s3_url, tmp_path):
    tensors = {f"{number}.weight": torch.rand(16, 64) for number in range(100)}
    upload(write_chunks(tmp_path / "dcp", tensors, 16), s3_url)
    result = convert(s3_url, tmp_path / "out", format="safetensors")
    assert_same_bits(read_weights(tmp_path / "out"), tensors)
    assert result["stats"]["requests"] < 100 + 5 * 16  # a write for each tensor, a few reads a rank


def _moved(metadata, offsets=None, sizes=None):
    chunk = metadata.state_dict_metadata["weight"].chunks[1]
    place = metadata.storage_data.pop(described.MetadataIndex("weight", chunk.offsets))
    chunk.offsets, chunk.sizes = (
        torch.Size(offsets or chunk.offsets),
        torch.Size(sizes or chunk.sizes),
    )
    metadata.storage_data[described.MetadataIndex("weight", chunk.offsets)] = place


def _placed(**changes):
    return lambda metadata: vars(next(iter(metadata.storage_data.values()))).update(changes)


def _shaped(*size):
    return lambda metadata: setattr(metadata.state_dict_metadata["weight"], "size", size)


def _chunks(metadata):
    return metadata.state_dict_metadata["weight"].chunks


EDITS = {
    "gap": (lambda m: _chunks(m).pop(1), "gap"),
    "no chunks": (lambda m: _chunks(m).clear(), "gap"),
    "overlap": (lambda m: _moved(m, offsets=(1, 0)), "overlap"),
    "twice": (lambda m: _chunks(m).append(copy.copy(_chunks(m)[0])), "overlap"),
    "negative offset": (lambda m: _moved(m, offsets=(-2, 0)), "outside"),
    "negative sizes": (lambda m: _moved(m, sizes=(-2, -4)), "whole number"),
    "huge chunk": (lambda m: _moved(m, sizes=(1 << 40, 1 << 20)), "too short"),
    "huge shape": (_shaped(1 << 62, 1 << 62), "gap"),
    "shape past 64 bits": (_shaped(1 << 70, 4), "is damaged"),
    "negative shape": (_shaped(-6, -4), "whole number"),
    "many dimensions": (_shaped(*[1] * 1000), "dimensions"),
    "parent folder": (_placed(relative_path="../other.distcp"), "outside its folder"),
    "absolute path": (_placed(relative_path="/no/such/file"), "outside its folder"),
    "negative place": (_placed(offset=-1), "negative"),
    "compressed": (_placed(transform_descriptors=["stream.zstd/1"]), "zstd"),
    "no places": (lambda m: m.storage_data.clear(), "is damaged"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_metadata_that_describes_no_tensor_is_named(edit, tmp_path):
    source = write_chunks(tmp_path / "dcp", {"weight": torch.rand(6, 4)}, 3)
    change, problem = EDITS[edit]
    change(metadata := pickle.loads((source / ".metadata").read_bytes()))
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ShardmillError, match=rf"dcp/\.metadata .*{problem}"):
        exported(source, tmp_path)
    assert not (tmp_path / "out").exists()


def enlarged(source):
    """Give its metadata enough other state to be read as a wide checkpoint's is."""
    metadata = pickle.loads((file := source / ".metadata").read_bytes())
    filler = [f"{number:0200}" for number in range(dcp_table.LEAST_SLIMMED_BYTES // 200)]
    metadata.__dict__ = {"filler": filler, **vars(metadata)}
    file.write_bytes(pickle.dumps(metadata))
    return file


def test_large_metadata_gives_the_same_tensors(tmp_path):
    tensors = {f"w{number}" * number: torch.rand(12, number) for number in range(1, 90)}
    enlarged(source := write_chunks(tmp_path / "dcp", tensors, 5))
    assert_same_bits(exported(source, tmp_path), tensors)


@pytest.mark.parametrize("kept", [0.5, 0.9999])
def test_large_metadata_that_is_cut_short_is_named(kept, tmp_path):
    file = enlarged(source := write_chunks(tmp_path / "dcp", {"weight": torch.rand(6, 4)}, 3))
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(NotReadyError, match=r"/\.metadata "):
        inspect(source)


@pytest.mark.parametrize("seed", range(20))
def test_a_slimmed_pickle_holds_the_same(seed, monkeypatch):
    """Its values are full of bytes that look like the memo's opcodes."""
    chance, values = random.Random(seed), []
    monkeypatch.setattr(dcp_table, "_BLOCK_BYTES", chance.choice([9, 100, 1 << 17]))
    makers = [
        lambda: bytes(chance.choices(b"\x94jh\0\x95.", k=chance.randrange(300))),
        lambda: "".join(chance.choices("\x94j\0\1", k=chance.randrange(300))),
        lambda: int.from_bytes(bytes(chance.choices(b"\x94j\0\1", k=chance.randrange(9)))),
        lambda: chance.choice([None, True, 0.5, {1}]),
        lambda: tuple(chance.choices(values[-9:] or [0], k=chance.randrange(2))),
        lambda: {"earlier": chance.choice(values or [0])},
    ]
    for _ in range(1500):
        values.append(chance.choice(makers)())
    assert pickle.load(dcp_table.slimmed(pickle.dumps(values, 4 + seed % 2))) == values


CRAFTED = {
    "deep lists": b"\x80\x04" + b"]" * 300_000 + b"a" * 299_999 + b".",
    "deep key": b"\x80\x04})" + b"\x85" * 1_000_000 + b"Ns.",
    "huge memo index": b"\x80\x04Nr" + struct.pack("<I", (1 << 31) - 1) + b".",
    "huge bytes": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b".",
    "huge bytearray": b"\x80\x05\x96" + struct.pack("<Q", 1 << 40) + b".",
    "huge frame": b"\x80\x04\x95" + struct.pack("<Q", 1 << 60) + b"N.",
    "empty": b"",
    "text": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("kind", CRAFTED)
def test_a_crafted_pickle_is_named(kind, tmp_path):
    (tmp_path / ".metadata").write_bytes(CRAFTED[kind])
    with pytest.raises(DamagedFileError, match=r"/\.metadata "):
        inspect(tmp_path)


def test_metadata_runs_nothing(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Call()))
    with pytest.raises(DamagedFileError, match=r"/\.metadata "):
        inspect(tmp_path)
    assert not (tmp_path / "made").exists()


def test_no_flipped_bit_gives_wrong_values_or_a_crash(tmp_path):
    """The metadata has no checksum, so a name at the top can change unseen."""
    chance, tensor = random.Random(0), torch.arange(24.0).view(6, 4)
    source = write_chunks(tmp_path / "dcp", {"weight": tensor}, 2)
    for victim in [source / ".metadata"] * 40 + [source / "__1_0.distcp"] * 60:
        data = bytearray(sound := victim.read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        victim.write_bytes(data)
        try:
            (found,) = exported(source, tmp_path).values()
            assert torch.equal(found, tensor)
        except ShardmillError as error:
            assert str(source) in str(error)
        victim.write_bytes(sound)


@pytest.mark.parametrize("spelling", [b"model.layers.0.weight", b"\x0flayers.0.weight"])
def test_a_changed_name_is_seen_where_it_was_nested(spelling, tmp_path):
    dcp.save({"model": {"layers.0.weight": torch.rand(6, 4)}}, checkpoint_id=tmp_path / "dcp")
    file = tmp_path / "dcp/.metadata"
    file.write_bytes(file.read_bytes().replace(spelling, spelling.replace(b"0", b"1")))
    with pytest.raises(DamagedFileError, match=r"dcp/\.metadata .*two names"):
        exported(file.parent, tmp_path)


def test_a_ranks_missing_metadata_is_named(live, tmp_path):
    source = shutil.copytree(CASES["dcp-hsdp"].folder(live) / "checkpoint", tmp_path / "dcp")
    (source / "__3.metadata").unlink()
    with pytest.raises(NotReadyError, match=r"__3\.metadata"):
        exported(source, tmp_path)


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 2)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(4, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("container", ["dcp", "torch.save"])
def test_one_of_several_models_is_chosen_with_its_optimizer(container, tmp_path):
    runs, tree = {"actor": trained(0), "critic": trained(1)}, {"step": 7}
    for name, (model, optimizer) in runs.items():
        tree |= {name: model.state_dict(), f"{name}_optimizer": optimizer.state_dict()}
    source = tmp_path / "saved"
    dcp.save(tree, checkpoint_id=source) if container == "dcp" else torch.save(tree, source)
    with pytest.raises(ShardmillError, match=r"actor, critic.*--model-key"):
        inspect(source)
    with pytest.raises(ShardmillError, match=r"'other'.*actor, critic"):
        inspect(source, model_key="other")
    for name, (model, optimizer) in runs.items():
        assert_same_bits(exported(source, tmp_path, model_key=name), model.state_dict())
        assert verify(source, tmp_path / "out", model_key=name)["ok"]
        assert convert(source, tmp_path / name, model_key=name)["step"] == 7
        for key, parameter in model.named_parameters():
            found = torch.load(tmp_path / name / f"zero/{key}/exp_avg.pt")["param"]
            assert torch.equal(found, optimizer.state[parameter]["exp_avg"])


def test_an_averaged_copy_does_not_get_the_models_optimizer(tmp_path):
    (model, optimizer), file = trained(0), tmp_path / "a.pt"
    models = {"model": model.state_dict(), "model_ema": trained(1)[0].state_dict()}
    torch.save(models | {"optimizer": optimizer.state_dict()}, file)
    assert inspect(file, model_key="model")["optimizer"]["states"] == ["exp_avg", "exp_avg_sq"]
    with pytest.raises(ShardmillError, match=r"no optimizer .* of model_ema"):
        convert(file, tmp_path / "out", model_key="model_ema")


def test_numbered_states_that_fit_several_names_are_refused(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    optimizer = torch.optim.AdamW(model[1].parameters())
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    with pytest.raises(ShardmillError, match=r"a\.pt numbers its parameters"):
        convert(tmp_path / "a.pt", tmp_path / "out", format="dcp")
    assert_same_bits(exported(tmp_path / "a.pt", tmp_path), model.state_dict())
