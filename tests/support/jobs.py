"""Runs jobs from tests."""

import asyncio
import functools
import subprocess
import sys
from contextlib import suppress

import psutil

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


def start(request, engine, control=None):
    """Start a job in the running event loop."""
    return asyncio.ensure_future(run_job(request, engine, control or JobControl()))


async def until(condition, unless=None):
    """Wait for a condition. `unless` is a job whose end, or error, should come only after it."""
    async with asyncio.timeout(120):
        while not condition():
            if unless is not None and unless.done():
                raise AssertionError(f"the job ended first, with {unless.result()}")
            await asyncio.sleep(0.01)


async def stop(job, control=None):
    """Cancel a job; given its control, suspend it so that it can be resumed."""
    if control is not None:
        control.keep_partial = True
    job.cancel()
    await asyncio.wait([job])
    assert job.cancelled(), f"the job ended with {job.result()}"


def in_loop(test):
    """Run an `async def` test."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return wrapper


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
