"""Runs jobs from tests."""

import asyncio
import pickle
import subprocess
import sys

from shardmill_workers.engines.base import Engine
from shardmill_workers.engines.execution import execute
from shardmill_workers.pipeline.runner import JobControl, run_job


class InlineEngine(Engine):
    """Runs tasks in the test's own process, which saves starting workers."""

    workers = 2

    async def run(self, call, on_progress):
        phase = pickle.loads(call.shared.pickled)
        outcome = await execute(phase, call.payload, call.roots, on_progress)
        if isinstance(outcome, Exception):
            raise outcome
        return pickle.loads(pickle.dumps(outcome))

    def forget(self, shared):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass


def run(request, control=None, engine=None):
    """Return a job's result, with its warnings under "warnings"."""
    control = control or JobControl()

    async def main():
        async with engine or InlineEngine() as started:
            return await run_job(request, started, control)

    return {**asyncio.run(main()), "warnings": control.warnings}


def shardmill(*arguments, **options):
    """Run the real command."""
    command = [sys.executable, "-m", "shardmill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
