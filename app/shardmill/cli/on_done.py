"""An embedded watch's `--on-done` command, which runs for each output at least once."""

import asyncio
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from shardmill.cli.terminal import tell
from shardmill_workers import storage
from shardmill_workers.errors import StorageError, UsageError
from shardmill_workers.storage import locations
from shardmill_workers.watch.outputs import Outputs


def _words(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--on-done cannot be read: {error}") from None
    if not words or shutil.which(words[0]) is None:
        raise UsageError(f"--on-done must begin with a program that can be run: {command!r}")
    return words


@contextmanager
def _tolerating_the_store() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        tell(f"warning: --on-done may be missed or repeated after a stop: {error}")


class OnDone:
    """An empty file beside the outputs marks each step whose command has yet to end."""

    def __init__(self, command: str, outputs: Outputs, as_json: bool) -> None:
        self._words, self._outputs, self._as_json = _words(command), outputs, as_json
        self._marker = locations.join(outputs.above, f".shardmill-on-done-{outputs.owner}-")
        self._due: asyncio.Queue[int] = asyncio.Queue()
        self.unfinished: set[int] = set()

    async def resume(self, converted: Collection[int]) -> None:
        with _tolerating_the_store():
            for step in sorted(converted):
                if await storage.stat(f"{self._marker}{step}"):
                    self.queue(step)

    async def expect(self, step: int) -> None:
        """Before the conversion, so that no kill can leave an output without its marker."""
        with _tolerating_the_store():
            await storage.write_file(f"{self._marker}{step}", b"")

    async def forget(self, step: int) -> None:
        with _tolerating_the_store():
            await storage.delete([f"{self._marker}{step}"])
        self.unfinished.discard(step)

    def queue(self, step: int) -> None:
        self.unfinished.add(step)
        self._due.put_nowait(step)

    async def run_forever(self) -> None:
        """One at a time, beside the conversions, which a long evaluation must not hold up."""
        while True:
            step = await self._due.get()
            if fault := await self._run(self._outputs.folder(step), str(step)):
                tell(f"warning: step {step}: --on-done {fault}")
                await asyncio.sleep(1)  # a stop of the whole group may have reached it first
            await self.forget(step)

    async def _run(self, folder: str, step: str) -> str | None:
        variables = {**os.environ, "SHARDMILL_FOLDER": folder, "SHARDMILL_STEP": step}
        try:
            process = await asyncio.create_subprocess_exec(
                *self._words,
                folder,
                step,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=2 if self._as_json else None,
            )
        except OSError as error:
            return f"could not be run: {error.strerror}"
        try:
            status = await process.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                process.terminate()
            raise
        return f"ended with status {status}" if status else None
