"""The `shardmill` command, with the `scripted` kind of job and a command for it."""

import sys
from types import SimpleNamespace

from shardmill.cli import main
from shardmill.cli.job_command import job_command
from shardmill_workers import kinds
from tests.support.scripted import ScriptedRequest


@job_command(lambda result: print(result["stamp"], result["text"]))
def command(destination: str, gate: str | None = None, fault: str | None = None, text: str = ""):
    return ScriptedRequest(destination=destination, gate=gate, fault=fault, text=text)


kinds.AnyRequest |= ScriptedRequest
sys.modules["shardmill.cli.scripted"] = SimpleNamespace(command=command, __spec__=__spec__)
main._COMMANDS += ("scripted",)
main.main()
