"""What callers paste, and what jobs come across, leaves no secret in the records or the log."""

import pytest

from tests.support.daemon import Daemon
from tests.support.scripted import MAIN

SECRET, TOKEN = "DUMMYSIGNATURE", "token-of-the-writer"
SIGNED = f"az://runs/gpt2?sv=2022-11-02&sp=rl&sig={SECRET}"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    flags = ["--root", folder, "--root", "az://runs", "--access-log", "--log-level", "debug"]
    (tokens := tmp_path_factory.mktemp("etc") / "tokens").write_text("token-from-the-file")
    with Daemon(folder, *flags, "--token-file", tokens, token=TOKEN, module=MAIN) as started:
        yield started


def is_kept(daemon, text):
    return any(text.encode() in file.read_bytes() for file in daemon.state.iterdir())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("source", SIGNED),
        ("source", f" {SIGNED}"),
        ("source", f"dummy.blob.example/runs/gpt2?sig={SECRET}"),
        ("source", f"s3://runs/a?X-Amz-Expires=60&X-Amz-Signature={SECRET}"),
        ("source", f"AccountName=dummy;AccountKey={SECRET}"),
        ("destination", f"'s3://key:{SECRET}@runs/a'"),
        ("tag", f"global_step3?sp=rl&sig={SECRET}"),
    ],
)
def test_a_pasted_credential_is_refused_unsaid(daemon, field, value):
    request = {"kind": "convert", "source": "a", "destination": "b", field: value}
    answer = daemon.http.post("/v1/jobs", json=request)
    assert (answer.status_code, answer.json()["errors"][0]["field"]) == (422, field)
    assert SECRET not in answer.text
    assert not is_kept(daemon, SECRET)


def test_the_access_log_keeps_only_what_it_knows(daemon):
    for target in (f"?source={SIGNED}", f"?{SECRET}", f"/az:%2F%2Fruns%3Fkey={SECRET}"):
        daemon.http.get(f"/v1/jobs{target}")
    assert SECRET not in daemon.http.get("/v1/jobs", params={"source": SIGNED}).text
    daemon.http.get(f"/v1/jobs?state=failed&limit=5&password={SECRET}")
    assert "GET /v1/jobs?state=failed&limit=5&password=[redacted] " in daemon.log
    assert not is_kept(daemon, SECRET)


def test_a_token_that_a_job_comes_across_is_in_neither_its_error_nor_the_log(daemon):
    (daemon.folder / "run").mkdir()
    (daemon.folder / "run/latest").write_text("token-from-the-file")
    job = daemon.run("inspect", source="run")
    assert "[redacted]" in job.error.detail
    assert not is_kept(daemon, "token-from-the-file")
    job = daemon.run("scripted", destination="out", text=f"it said {TOKEN}")
    assert job.warnings == ["it said [redacted]"]


def test_a_link_leads_no_job_to_a_token_file_under_a_root(tmp_path):
    (tmp_path / "tokens").write_text("token-from-the-file")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("1 2 3")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n1\n")
    fields = {"source": "texts", "tokenizer_type": "BertWordPieceCase", "vocab_file": "vocab.txt"}
    with Daemon(tmp_path, "--token-file", "tokens", token=TOKEN) as daemon:
        assert daemon.run("preprocess", destination="one", **fields).state == "succeeded"
        (tmp_path / "texts/b.txt").symlink_to("../tokens")
        job = daemon.run("preprocess", destination="two", **fields)
    assert "b.txt is, or links to, the daemon's own tokens" in job.error.detail
