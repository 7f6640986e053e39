"""`shardmill serve` refuses a wrong set-up with a message, before it serves anything."""

import socket

import pytest
import typer
from typer.testing import CliRunner

from shardmill.api import daemon
from shardmill.cli import serve
from shardmill_workers.pipeline import areas
from tests.support.daemon import Daemon
from tests.support.jobs import shardmill


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(daemon, "configure_logs", lambda *_: None)
    app = typer.Typer()
    app.command()(serve.command)
    return lambda *flags, **variables: CliRunner().invoke(app, flags, env=variables)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--host", "0.0.0.0"], 2, "set a token"),
        (["--root", "missing"], 2, "is not a folder"),
        (["--token", "a b"], 2, "printable ASCII"),
        (["--token", ""], 2, "not empty"),
        (["--token", "$(TOKEN)"], 2, "cannot be a token"),
        (["--token", "hunter2", "--token", "read-only"], 2, "cannot be a token"),
        (["--token-file", "missing"], 1, "cannot read missing"),
        (["--tls-key", "key"], 2, "goes with --tls-cert"),
        (["--tls-cert", "missing"], 2, "cannot load the certificate missing"),
        (["--allowed-host", "https://a/"], 2, "takes a name"),
        (["--webhook", "http://127.0.0.1:9/hunter2"], 2, "needs a secret"),
        (["--webhook", "127.0.0.1:9/hunter2"], 2, "takes a URL"),
        (["--webhook", "http://127.0.0.1:9", "--webhook-secret", "hunter2"], 2, "24 bytes"),
        (["--webhook", "http://127.0.0.1:9", "--webhook-secret", "hunter2!" * 8], 2, "base64"),
        (["--max-body-size", "lots"], 2, "--max-body-size"),
        (["--keep-days", "nan"], 2, "finite"),
        (["--database-url", "mysql://me:hunter2@localhost/a"], 2, "must look like"),
        (["--database-url", "postgresql://me:a@hunter2@localhost/a"], 2, "percent-encoded"),
        (["--database-url", "postgresql://me:hunter2/a@localhost/a"], 2, "percent-encoded"),
        (["--database-url", "postgresql://me:hunter2%zz@localhost/a"], 2, "percent-encoded"),
        (["--database-url", "postgresql://me:hunter2@localhost/a?tls=1"], 2, "no option tls"),
        (["--state-dir", areas.NAME], 2, "work folders"),
        (["--state-dir", "/dev/null/a"], 1, "cannot write /dev/null/a"),
    ],
)
def test_a_wrong_setting(invoke, flags, status, message):
    result = invoke("--port", "0", *flags)
    assert (result.exit_code, message in result.output) == (status, True), result.output
    assert "hunter2" not in result.output


def test_a_port_that_is_taken(invoke):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = invoke("--port", str(taken.getsockname()[1]))
    assert (result.exit_code, "another --host or --port" in result.output) == (1, True)


def test_roots_come_from_their_variable_unless_flags_name_some(invoke, monkeypatch):
    given = []
    monkeypatch.setattr(daemon, "serve", lambda settings: given.append(list(settings.root)))
    roots = "/my data:s3://bucket/a, /b"
    invoke(SHARDMILL_ROOT=roots)
    invoke("--root", "/a,b", SHARDMILL_ROOT=roots)
    assert given == [["/my data", "s3://bucket/a", "/b"], ["/a,b"]]


def test_a_state_folder_that_is_taken_or_damaged(tmp_path):
    with Daemon(tmp_path):
        second = shardmill("serve", "--port", 0, cwd=tmp_path, timeout=100)
    assert (second.returncode, "another daemon is using" in second.stderr) == (1, True)
    (database := tmp_path / ".shardmill-state/jobs.sqlite3").write_bytes(b"not a database" * 100)
    third = shardmill("serve", "--port", 0, cwd=tmp_path, timeout=100)
    assert (third.returncode, str(database) in third.stderr) == (1, True)
    assert "Traceback" not in third.stderr
    assert database.read_bytes() == b"not a database" * 100
