"""Saves states in a thread, so that the training step never waits for storage."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from shardmill.loader import _checkpoints
from shardmill.loader._checkpoints import Saved
from shardmill_workers.errors import StorageError

_log = logging.getLogger("shardmill.loader")


class _SameThread(ThreadPoolExecutor):
    """The last save may come while Python exits, when a real pool takes no more work."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Saver:
    def __init__(self, folder: str, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._waiting: queue.SimpleQueue[tuple[Saved, bool] | None] = queue.SimpleQueue()
        self._failure: StorageError | None = None
        self._held: Saved | None = None
        self._thread = threading.Thread(target=self._run, name="shardmill-saver", daemon=True)
        self._thread.start()

    def start_run(self, saved: Saved) -> None:
        """Save where a run starts, and remove the later states of the run that it replaces."""
        self._waiting.put((saved, True))

    def hold(self, saved: Saved) -> None:
        """Keep a state until the trainer has finished the step that it has just been given."""
        self._held = saved

    def release(self) -> None:
        if self._held:
            self._waiting.put((self._held, False))
            self._held = None

    def discard(self) -> None:
        self._held = None

    def raise_failure(self) -> None:
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure

    def finish(self) -> None:
        if self._held:
            _log.warning(
                "Step %d is not saved, since it may be unfinished; "
                "close the loader after the last step, or resume with resume_step",
                self._held["step"],
            )
        self._waiting.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        with closing(asyncio.new_event_loop()) as loop:
            loop.set_default_executor(_SameThread())
            while entry := self._waiting.get():
                saved, starts_run = entry
                # Slow storage must not build up a backlog of states that would be dropped anyway.
                if starts_run or self._waiting.qsize() <= self._keep:
                    loop.run_until_complete(self._save(saved, starts_run))

    async def _save(self, saved: Saved, starts_run: bool) -> None:
        started, step = time.perf_counter(), saved["step"]
        try:
            location = await _checkpoints.save(self._folder, saved, self._keep, starts_run)
        except Exception as error:
            self._failure = StorageError(f"the loader could not save step {step}: {error}")
            _log.error("%s", self._failure)
        else:
            seconds = time.perf_counter() - started
            _log.info(
                "Saved the loader checkpoint of step %d to %s in %.3f s", step, location, seconds
            )
