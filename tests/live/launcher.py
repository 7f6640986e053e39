"""Runs the scripts of this folder on request, each in a fork, so that they share slow imports.

Reads one JSON object a line: {"script", "arguments", "log", "ranks"}, and answers with the exit
status. With `ranks`, the script runs that many times at once, as under torchrun.
"""

import importlib
import json
import os
import socket
import sys
import traceback

import make_checkpoint  # noqa: F401 (it sets DeepSpeed's environment, so it comes first)


def _start(job, variables):
    if pid := os.fork():
        return pid
    status = 1
    try:
        log = os.open(job["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update({name: str(value) for name, value in variables.items()})
        sys.argv[1:] = job["arguments"]
        sys.modules[job["script"]].main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _rank_variables(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    sizes = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    return [{**sizes, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]


def _run(job):
    importlib.import_module(job["script"])
    running = {_start(job, own) for own in (_rank_variables(job["ranks"]) or [{}])}
    worst = 0
    while running:
        pid, status = os.wait()
        running.discard(pid)
        worst = worst or status
        for other in running if status else ():
            os.kill(other, 9)
    return worst


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for model in ("gpt2", "llama", "mixtral", "qwen2"):
        importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    importlib.import_module("torch._dynamo")
    for line in sys.stdin:
        print(f"STATUS {_run(json.loads(line))}", file=answers)


if __name__ == "__main__":
    main()
