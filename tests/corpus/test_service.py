"""The commands, the daemon, blob stores, and jobs that are interrupted."""

import asyncio
import gzip
import json

import pytest

from shardmill_workers.corpus import joining
from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.pipeline.runner import JobControl, run_job
from shardmill_workers.transfer import uploads
from tests.corpus.samples import json_lines, read_rows, read_texts, shuffled, texts
from tests.corpus.test_reading import parquet
from tests.corpus.test_shards_and_merge import merge, shard_prefixes
from tests.support import gcs, jobs
from tests.support.daemon import Daemon
from tests.support.files import read_tree, upload, write_tree


def download(url, folder):
    write_tree(str(folder), files := read_tree(url))
    return sorted(files)


def test_over_http_from_minio_to_minio(minio_url, byte_tokenizer, tmp_path):
    documents = texts(6000)
    sources = {
        "a.jsonl": json_lines(documents[:4000]),
        "b.jsonl.gz": gzip.compress(json_lines(documents[4000:5000])),
        "c.parquet": parquet([{"text": text} for text in documents[5000:]]),
    }
    write_tree(f"{minio_url}/in", sources)
    upload(byte_tokenizer, f"{minio_url}/tokenizer")
    request = {"source": f"{minio_url}/in", "tokenizer": f"{minio_url}/tokenizer"}
    with Daemon(tmp_path, "--root", minio_url) as daemon:
        job = daemon.run(
            "preprocess",
            **request,
            destination=f"{minio_url}/out/c",
            append_eod=True,
            shuffle=True,
            seed=11,
        )
        assert job.state == "succeeded", job.error
        assert job.result["stats"]["requests"] < len(documents) / 20

        write_tree(f"{minio_url}/in", {"d.jsonl": b'{"text": "a"}\n{"text": 1}\n'})
        job = daemon.run("preprocess", **request, destination=f"{minio_url}/out/bad")
        assert job.state == "failed"
        assert f"{minio_url}/in/d.jsonl, line 2" in str(job.error)

        outside = {**request, "kind": "preprocess", "tokenizer": str(byte_tokenizer)}
        reply = daemon.http.post("/v1/jobs", json={**outside, "destination": f"{minio_url}/x"})
        assert reply.is_client_error
        assert "tokenizer" in reply.text
    names = download(f"{minio_url}/out", tmp_path / "out")
    assert names == [f"c_text_document.{end}" for end in ("bin", "idx", "record.json")]
    expected = [[*text.encode(), 256] for text in shuffled(documents, 11)]
    assert read_rows(tmp_path / "out/c_text_document") == expected


def test_shards_are_written_and_merged_on_every_store(mill, store_url):
    write_tree(store_url, {"in/a.jsonl": json_lines(texts(200))})
    result = mill.run(f"{store_url}/in/*.jsonl", destination=f"{store_url}/c", shard_size="20kB")
    assert merge(f"{store_url}/out/all", result["prefix"])["pairs"] > 1
    download(f"{store_url}/out", mill.folder / "copy")
    assert read_texts(mill.folder / "copy/all") == texts(200)


def test_an_interrupted_job_writes_only_the_shards_that_it_lacks(mill, monkeypatch):
    request = mill.request(mill.file(texts(200)), shard_size="4kB", shuffle=True)
    control, copy, copied = JobControl(keep_partial=True), joining._Copy.write, []

    async def interrupt():
        job = asyncio.create_task(run_job(request, InlineEngine(1), control))

        async def copy_until_the_fourth(self, advance):
            copied.append(self.location)
            if len(copied) == 4:
                job.cancel()
            return await copy(self, advance)

        monkeypatch.setattr(joining._Copy, "write", copy_until_the_fourth)
        await job

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(interrupt())
    assert not list(mill.folder.glob("out/[!.]*"))
    prefixes = shard_prefixes(jobs.run(request)["outputs"][0]["prefix"])
    assert len(copied) == len(prefixes) + 1
    assert [text for prefix in prefixes for text in read_texts(prefix)] == shuffled(texts(200), 0)


def test_megatrons_command_line_runs_as_it_is(mill, byte_tokenizer):
    mill.file([{"title": "t", "body": "b"}])
    line = (
        "preprocess --input corpus.jsonl --output-prefix my --json-keys title body --append-eod "
        "--tokenizer-type HuggingFaceTokenizer --dataset-impl mmap --workers 2 --log-interval 9"
    )
    done = jobs.shardmill(*line.split(), "--tokenizer-model", byte_tokenizer, cwd=mill.folder)
    assert done.returncode == 0, done.stderr
    assert "my_body_document: 1 document, 2 tokens (uint16)" in done.stdout
    line = "merge my_title_document my_body_document all --json"
    done = jobs.shardmill(*line.split(), cwd=mill.folder)
    assert json.loads(done.stdout)["result"]["pairs"] == 2
    assert read_rows(mill.folder / "all") == [[ord("t"), 256], [ord("b"), 256]]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--json-keys title data out", ["title"]),
        ("data out --json-keys title body", ["title", "body"]),
        ("--output-prefix out data --json-keys title body", ["title", "body"]),
        ("--json-keys title body data new/out", ["title", "body"]),
        ("--json-keys title body data --output-prefix out", ["title", "body"]),
    ],
)
def test_a_folder_ends_the_keys_only_if_no_source_would_be_left(mill, byte_tokenizer, line, keys):
    for folder in ("data", "body"):
        write_tree(mill.folder / folder, {"a.jsonl": b'{"title": "t", "body": "b"}'})
    flags = ["--tokenizer", byte_tokenizer, *line.split(), "--json"]
    result = json.loads(jobs.shardmill("preprocess", *flags, cwd=mill.folder).stdout)["result"]
    assert [output["key"] for output in result["outputs"]] == keys
    assert result["input"]["files"] == 1


def test_a_failure_is_a_message_and_an_exit_status(mill, byte_tokenizer):
    path = mill.file(json_lines(texts(9000)) + b"{\n")
    done = jobs.shardmill("preprocess", path, mill.folder / "out/c", "--tokenizer", byte_tokenizer)
    assert done.returncode == 1
    assert f"{path}, line 9001: broken JSON" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (mill.folder / "out").exists()
    assert jobs.shardmill("preprocess", path, "--tokenizer", byte_tokenizer).returncode == 2


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shard_size": "20kB"}], ids=str)
def test_a_part_of_an_upload_may_end_at_any_byte(
    mill, gcs_service, gcs_url, tiny_tasks, monkeypatch, options
):
    monkeypatch.setattr(gcs, "_LEAST_PART_BYTES", 0)
    monkeypatch.setattr(uploads, "_MOST_UNSHARED_BYTES", 0)
    monkeypatch.setattr(uploads, "part_bytes_for", lambda _: 1201)
    source = mill.file(texts(120))
    mill.run(source, destination=mill.folder / "local/c", **options)
    result = mill.run(source, destination=f"{gcs_url}/out/c", **options)
    assert "finish uploads" in [phase["name"] for phase in result["stats"]["phases"]]
    assert read_tree(f"{gcs_url}/out") == read_tree(mill.folder / "local")
    assert gcs_service.uploads == {}
