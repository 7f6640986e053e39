"""What other accounts can see of a command's flags."""

import json
import subprocess
import sys

import psutil

_HIDE_AND_WAIT = """
import json, sys
from shardmill.cli.secret_flags import hide_secret_flags
hide_secret_flags()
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
