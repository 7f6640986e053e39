"""The Hugging Face hub, as a store and as the source of a model's files."""

import asyncio
import gzip
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models

from shardmill_workers import storage
from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.errors import ShardmillError, StorageError, UsageError
from shardmill_workers.storage import ByteRange, Listing
from shardmill_workers.storage.hub_download import download
from shardmill_workers.storage.scope import storage_scope
from tests.corpus.samples import read_rows
from tests.support import checkpoints, services
from tests.support.files import read_tree
from tests.support.http_mock import Answer
from tests.support.hub import TOKEN
from tests.support.jobs import run, shardmill

WEIGHTS = random.Random(0).randbytes(50_000)
FILES = {
    "config.json": b"{}",
    "tokenizer.json": b"[]",
    "model.safetensors": WEIGHTS,
    "empty": b"",
    "a b/100%#?@é.txt": b"odd",
    "a b/deep/er": WEIGHTS[::-1],
}
CASE = "z2-plain-dp3"
MODEL = "hf://team/model"


def patience(seconds):
    return services.environment({"SHARDMILL_STORAGE_TIMEOUT": str(seconds)})


def stat(location):
    return asyncio.run(storage.stat(location))


def fetch(model="team/model", patterns=("*.json", "model.safetensors", "absent")):
    return {p.name: p.read_bytes() for p in asyncio.run(download(model, patterns)).iterdir()}


@pytest.fixture
def hub(hub):
    hub.push("team/model", FILES)
    return hub


def test_listings_agree_with_stat_and_with_the_files(hub):
    assert read_tree(MODEL) == FILES
    assert asyncio.run(storage.walk(MODEL)) == [stat(f"{MODEL}/{name}") for name in sorted(FILES)]
    assert asyncio.run(storage.list_folder(f"{MODEL}/a b")) == Listing(
        [stat(f"{MODEL}/a b/100%#?@é.txt")], [f"{MODEL}/a b/deep"]
    )
    for location in ("hf://team", "hf://datasets/team", f"{MODEL}/a", f"{MODEL}@%2E%2E/x"):
        assert (stat(location), asyncio.run(storage.walk(location))) == (None, [])
    assert stat(MODEL) is stat(f"{MODEL}/a b") is None


def test_datasets_and_revisions_are_told_apart(hub):
    first = hub.push("datasets/team/model", {"f": b"first"})
    hub.push("datasets/team/model", {"f": b"main"})
    for revision in ("v1", "refs/pr/3", "refs/convert/parquet", "a/b"):
        hub.push("datasets/team/model", {"f": revision.encode()}, revision)
    wanted = {"": "main", f"@{first}": "first", "@v1": "v1", "@a%2Fb": "a/b"}
    wanted |= {f"@{name}": name for name in ("refs/pr/3", "refs/convert/parquet")}
    for suffix, text in wanted.items():
        assert read_tree(f"hf://datasets/team/model{suffix}") == {"f": text.encode()}
    assert read_tree("hf://models/team/model") == FILES


def test_ranges_come_from_the_other_host_which_gets_no_token(hub):
    hub.gated.add("team/model")
    chance = random.Random(1)
    spans = [(chance.randrange(40_000), chance.randrange(9_000)) for _ in range(30)]
    with services.environment({"HF_TOKEN": TOKEN}):
        file = stat(f"{MODEL}/model.safetensors")
        assert asyncio.run(storage.read(file, 7, 1)) == WEIGHTS[7:8]
        hub.requests.clear()
        blocks = asyncio.run(storage.read_ranges([ByteRange(file, *span) for span in spans]))
        assert blocks == [WEIGHTS[offset : offset + length] for offset, length in spans]
        assert hub.requests == []
        hub.signature = "second"
        assert asyncio.run(storage.read(file, 49_999)) == WEIGHTS[-1:]
    assert all(r.headers["Range"] and not r.headers["Authorization"] for r in hub.cdn_requests)


def test_a_push_in_mid_job_never_mixes_two_versions_of_a_file(hub):
    begun, unread = stat(f"{MODEL}/config.json"), stat(f"{MODEL}/model.safetensors")
    assert asyncio.run(storage.read(begun, 0, 1)) == b"{"
    hub.push("team/model", {"config.json": b"[]", "model.safetensors": WEIGHTS[::-1]})
    assert asyncio.run(storage.read(begun, 1, 1)) == b"}"
    with pytest.raises(StorageError, match="safetensors changed while the job ran"):
        asyncio.run(storage.read(unread, 0, 1))


def test_a_mirror_that_ignores_ranges_is_named(hub):
    file = stat(f"{MODEL}/model.safetensors")
    hub.intercept = lambda request: Answer(200, WEIGHTS) if request.method == "GET" else None
    with pytest.raises(StorageError, match="does not serve parts of it"):
        asyncio.run(storage.read(file, 5, 10))


def test_a_mirror_may_have_etags_of_its_own(hub):
    headers = {"ETag": '"its own"', "X-Repo-Commit": hub.push("team/model", {"a": b"data"})}
    hub.intercept = lambda request: request.method == "HEAD" and Answer(200, b"data", headers)
    assert read_tree(MODEL) == {"a": b"data"}


def test_a_busy_hub_is_asked_again(hub):
    statuses = [429, None, 503, None, None, 502]
    hub.intercept = lambda _: statuses and (status := statuses.pop()) and Answer(status)
    assert read_tree(MODEL) == FILES
    assert not statuses


@pytest.mark.parametrize(
    "use", [lambda name: read_tree(f"hf://{name}"), fetch], ids=["url", "name"]
)
@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("team/other", None, "no such repository; check its name, or set HF_TOKEN"),
        ("team/model@v9", None, "no such revision"),
        ("team/gated", None, "gated; accept its terms"),
        ("team/model", Answer(200, b"<html>"), "the answer is not the hub's"),
        ("team/model", "hang", "stopped answering"),
    ],
)
def test_a_failure_names_the_repository_and_its_cause(hub, use, name, answer, cause):
    hub.push("team/gated", FILES)
    hub.gated.add("team/gated")
    hub.intercept = hub.hang if answer == "hang" else lambda _: answer
    with patience(0.1 if answer == "hang" else 30), pytest.raises(StorageError) as raised:
        use(name)
    assert name in str(raised.value)
    assert cause in str(raised.value)
    assert "127.0.0.1" not in str(raised.value)


def test_the_hub_is_read_only_and_within_the_roots(hub):
    for write in (storage.write_file(f"{MODEL}/new", b"."), storage.delete([f"{MODEL}/empty"])):
        with pytest.raises(ShardmillError, match="hf:// is read-only"):
            asyncio.run(write)
    with storage_scope(["hf://other"]), pytest.raises(StorageError, match="outside the daemon's"):
        read_tree(MODEL)
    assert hub.requests == []
    for root in ("hf://team", MODEL, f"{MODEL}@main"):
        with storage_scope([root]):
            assert read_tree(f"{MODEL}@main") == FILES
    for root in (f"{MODEL}@v1", f"{MODEL}/a b", "hf://team/mod"):
        with storage_scope([root]), pytest.raises(StorageError, match="outside the daemon's"):
            read_tree(f"{MODEL}@main/a b")


def test_a_checkpoint_is_converted_from_the_hub_but_not_to_it(hub, tmp_path):
    hub.push("team/run", read_tree(checkpoints.source(CASE)), "v1")
    done = shardmill("convert", "hf://team/run@v1", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    checkpoints.assert_universal_is_true(tmp_path / "out", CASE)
    hub.requests.clear()
    with pytest.raises(UsageError, match="hf:// is read-only"):
        checkpoints.convert("hf://team/run@v1", f"{MODEL}/out")
    assert hub.requests == []


def test_a_dataset_is_tokenized_from_the_hub(hub, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    hub.push("team/words", {"tokenizer.json": tokenizer.to_str().encode()})
    table = pa.table({"text": ["b"] * 500})
    pq.write_table(table, stream := io.BytesIO(), use_dictionary=False, compression=None)
    data = {
        "data/0.jsonl.gz": gzip.compress(b'{"text": "a"}\n'),
        "data/1.parquet": stream.getvalue(),
    }
    hub.push("datasets/team/text", {"README.md": b"# Text", ".gitattributes": b"*", **data})
    for number, source in enumerate(["", "/data", "@main/*/[01].*"]):
        request = PreprocessRequest(
            source=f"hf://datasets/team/text{source}",
            destination=f"{tmp_path}/{number}",
            tokenizer="hf://team/words",
        )
        assert read_rows(run(request)["outputs"][0]["prefix"]) == [[1]] + [[2]] * 500


def test_chosen_files_are_downloaded_and_then_outlast_the_hub(hub, monkeypatch):
    wanted = {name: FILES[name] for name in ("config.json", "tokenizer.json", "model.safetensors")}
    assert fetch() == wanted
    with pytest.raises(StorageError, match="team/model has none of these files on the hub: absent"):
        fetch(patterns=["absent"])
    hub.intercept = hub.hang
    with patience(0.1):
        assert fetch() == wanted
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == wanted
    with pytest.raises(StorageError, match="team/other from the hub: HF_HUB_OFFLINE is set"):
        fetch("team/other")
    assert hub.requests == []


@pytest.mark.slow
def test_a_download_that_hangs_half_way_times_out(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the library's pauses between its tries
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1000)
    hub.intercept = lambda request: "signature" in request.query and hub.hang(request)
    with patience(1), pytest.raises(StorageError, match=r"model\.safetensors did not arrive"):
        fetch()
