"""`analyze` among the other parts: after `preprocess`, over HTTP, on blob stores."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from shardmill.analysis import Metric, analyze
from shardmill.loader import Curriculum, TokenLoader
from shardmill_workers.analysis.request import AnalyzeRequest
from tests.analysis.reference import ALL, assert_built_in, expected_values
from tests.support.daemon import Daemon
from tests.support.datasets import folder_bytes, random_sequences, write_sharded
from tests.support.files import read_tree, upload
from tests.support.jobs import run

EOD = 300


def write_corpus(folder, rows):
    """A word is its own id."""
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(EOD + 1)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    lines = (json.dumps({"text": " ".join(map(str, row))}) for row in rows)
    (folder / "corpus.jsonl").write_text("\n".join(lines))


def test_over_http_from_a_corpus_to_a_curriculum(tmp_path):
    rows = random_sequences(400)
    write_corpus(tmp_path, rows)
    with Daemon(tmp_path) as daemon:
        options = {"tokenizer": "tokenizer.json", "append_eod": True, "eod_id": EOD}
        made = daemon.run(
            "preprocess", source="corpus.jsonl", destination="c", shard_size="6KB", **options
        )
        prefix = made.result["outputs"][0]["prefix"]
        request = {"kind": "analyze", "source": prefix, "destination": "out", "metrics": ALL}
        job = daemon.http.post("/v1/jobs", json={**request, "seq_len": 16}).json()
        ended = daemon.client.wait(job["id"])
        failed = daemon.run("analyze", source=prefix, destination="other", metrics=["nope"])
    stream = np.concatenate([[*row, EOD] for row in rows])
    windows = stream[: (len(stream) - 1) // 16 * 16].reshape(-1, 16)
    assert ended.state == "succeeded"
    assert sum(ended.result["metrics"]["vocab_rarity"]["histogram"]["counts"]) == len(windows)
    assert "seqlen is constant" in ended.warnings[0]
    assert_built_in(tmp_path / "out", windows)
    assert failed.state == "failed" and "unknown metric 'nope'" in str(failed.error)
    assert not (tmp_path / "other").exists()

    rarities = np.array(expected_values(windows)["vocab_rarity"])
    easiest = windows[rarities <= np.percentile(rarities, 10, method="inverted_cdf")]
    curriculum = Curriculum(tmp_path / "out", "vocab_rarity", {0: 10})
    batch = next(TokenLoader(prefix, 16, len(easiest), curriculum=curriculum))
    assert sorted(batch["input_ids"].tolist()) == sorted(easiest.tolist())


def test_every_store_gives_the_same_files(tmp_path, store_url):
    rows = random_sequences(200)
    local = write_sharded(tmp_path / "data" / "d", rows, [50])
    source = f"{upload(tmp_path / 'data', f'{store_url}/data')}/d"
    run(AnalyzeRequest(source=local, destination=str(tmp_path / "out"), metrics=ALL))
    result = run(AnalyzeRequest(source=source, destination=f"{store_url}/out", metrics=ALL))
    assert read_tree(f"{store_url}/out") == folder_bytes(tmp_path / "out") != {}
    assert f"{store_url}/out/seqlen/" in json.dumps(result["deepspeed_config"])

    first = Metric("first", lambda batch: batch[:, 0], arrays="numpy")
    result = analyze(source, f"{store_url}/out", first, overwrite=True)
    assert result["metrics"]["first"]["max"] == max(row[0] for row in rows)
    assert {name.split("/")[0] for name in read_tree(f"{store_url}/out")} == {
        "analysis.json",
        "first",
    }
