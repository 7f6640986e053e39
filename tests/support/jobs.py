"""Runs jobs from tests."""

import asyncio
import subprocess
import sys

from shardmill_workers.engines.inline import InlineEngine
from shardmill_workers.pipeline.runner import JobControl, run_job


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
