"""What other accounts can see of a command's flags."""

import json
import subprocess
import sys

import psutil

from tests.support.daemon import Daemon

_HIDE_AND_WAIT = """
import json, sys
import shardmill.cli
print(json.dumps(sys.argv[1:]), flush=True)
sys.stdin.read()
"""


def test_only_the_values_of_secret_flags_are_hidden():
    secret = ["--token", "serve", "--read-token=r=o", "--database-url", "postgresql://a:b@c"]
    secret += ["--webhook", "http://a/b", "--webhook-secret", "whsec_é", "--token", ""]
    plain = ["serve", "--token-file", "tokens", "--tokenizer=gpt2", "a--token", "b"]
    command = [sys.executable, "-c", _HIDE_AND_WAIT, *secret, *plain]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline()) == [*secret, *plain]
        shown = psutil.Process(process.pid).cmdline()[3:]
    hidden = ["--token", "x" * 5, "--read-token=xxx", "--database-url", "x" * 18]
    hidden += ["--webhook", "x" * 10, "--webhook-secret", "x" * 8, "--token", ""]
    assert shown == [*hidden, *plain]


def test_a_daemon_takes_a_token_that_neither_it_nor_its_workers_show(tmp_path):
    with Daemon(tmp_path, "--token", "hunter2", "--read-token=hunter3") as daemon:
        for token, status in (("hunter2", 200), ("hunter3", 200), ("x" * 7, 401)):
            answer = daemon.http.get("/v1/jobs", headers={"Authorization": f"Bearer {token}"})
            assert answer.status_code == status
        main = psutil.Process(daemon.process.pid)
        shown = " ".join(word for each in (main, *main.children()) for word in each.cmdline())
    assert "--token" in shown and "hunter" not in shown
