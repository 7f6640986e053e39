"""The loader that users hold."""

import logging
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NoReturn, Self

import numpy as np

from shardmill._blocking import run_blocking
from shardmill.loader import _checkpoints
from shardmill.loader._batches import NO_LABEL, Batcher, TensorBatch
from shardmill.loader._cache import BlockCache
from shardmill.loader._curriculum import Curriculum
from shardmill.loader._errors import SettingsError, whole_number
from shardmill.loader._feed import Feed
from shardmill.loader._open_files import OpenFiles
from shardmill.loader._order import Order
from shardmill.loader._prefetch import Prefetcher
from shardmill.loader._saver import Saver
from shardmill.loader._share import find_share, refuse_second_split
from shardmill.loader._sources import Data, Location, finite_samples, open_sources
from shardmill.loader._state import Position, States
from shardmill.loader._stream import TokenStream
from shardmill_workers.sizes import parse_size
from shardmill_workers.storage import locations
from shardmill_workers.storage.mounts import refuse_mounted_bucket

_MOST_WORKERS = 256
_LONGEST_WINDOW = (1 << 27) - 1

_log = logging.getLogger("shardmill.loader")


class _Resources:
    """What must end with a loader. It holds no reference to it, so that a dropped one ends too."""

    def __init__(self, files: OpenFiles) -> None:
        self.files, self.process = files, os.getpid()
        self.prefetcher: Prefetcher | None = None
        self.saver: Saver | None = None

    def stop_workers(self) -> None:
        prefetcher, self.prefetcher = self.prefetcher, None
        if prefetcher:
            prefetcher.stop()

    def close(self) -> None:
        if os.getpid() != self.process:
            return  # a fork's copy: all this is its parent's
        self.stop_workers()
        self.files.close()
        if self.saver:
            self.saver.finish()


class TokenLoader:
    """An iterator over one data-parallel rank's batches of `seq_len` tokens.

    The global order is a pure function of the data, the seed and the position, whatever the
    ranks, the workers and the batch sizes. A batch is a dict of int64 tensors, `input_ids` and
    `labels`. **Labels are shifted**, as Megatron wants them: each is the next token. They are
    also under `shift_labels`, which tells Hugging Face's loss not to shift them again.

    Args:
        data: A dataset's prefix, a path or a URL; a list of them, mixed by size; or a dict of
            prefixes and weights.
        global_batch_size: The samples of one step, on all ranks together.
        rank, world_size, process_group: The data-parallel ones. On several processes, give the
            first two or the last.
        micro_batch_size: Yield a rank's share of each step in batches of this size.
        epochs: End after so many passes; the last step is filled with rows whose labels are -100.
            The loader then has a `len`, and each `iter` starts again. By default it never ends.
        num_workers: Processes that read ahead. With 0, `next` itself reads.
        document_boundaries: Add `position_ids` and `cu_seqlens`, which restart at documents.
        curriculum: Draws easy samples first. In a mix, each dataset can have one.
        checkpoint_dir, checkpoint_interval, checkpoint_keep: Resume from this folder or URL,
            save there every so many steps, and keep so many states.
        resume_step: Resume after this many steps, not from the newest state.
        allow_changes: Accept a state from other data or settings.
        cache_dir, cache_size: The local cache of a blob store's data.
        pin_memory: Pin batches, if there is a GPU.
        timeout: Seconds to wait for workers that are alive but silent.
    """

    def __init__(
        self,
        data: Data,
        seq_len: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        num_workers: int = 0,
        shuffle: bool = True,
        shift_labels: bool = True,
        document_boundaries: bool = False,
        curriculum: Curriculum | Sequence[Curriculum] | None = None,
        checkpoint_dir: Location | None = None,
        checkpoint_interval: int | None = None,
        checkpoint_keep: int = 3,
        resume_step: int | None = None,
        allow_changes: bool = False,
        cache_dir: Location | None = None,
        cache_size: int | str = "1GiB",
        pin_memory: bool = True,
        timeout: float | None = 600,
    ) -> None:
        self._seq_len = whole_number("seq_len", seq_len, 1, _LONGEST_WINDOW)
        seed = whole_number("seed", seed, -(1 << 63), (1 << 64) - 1)
        self._share = find_share(
            global_batch_size, micro_batch_size, rank, world_size, process_group
        )
        self._workers = whole_number("num_workers", num_workers, 0, _MOST_WORKERS)
        if timeout is not None and not 0 < timeout < 1e9:
            raise SettingsError(
                f"timeout must be seconds above 0, or None, not {timeout}", "timeout"
            )
        if (checkpoint_dir is None) != (checkpoint_interval is None):
            raise SettingsError("pass checkpoint_dir and checkpoint_interval together")
        if checkpoint_dir is None and resume_step is not None:
            raise SettingsError("resume_step picks a state in checkpoint_dir; pass that too")
        self._timeout, self._allow_changes = timeout, allow_changes
        self._shift_labels, self._pin_memory = shift_labels, pin_memory

        files = OpenFiles(
            BlockCache(_cache_folder(cache_dir), parse_size(cache_size, "cache_size"))
        )
        self._resources = _Resources(files)
        self._close = weakref.finalize(self, self._resources.close)
        sources = open_sources(data, curriculum, self._seq_len, files)
        self._epoch_samples = sum(source.windows for source in sources)
        self._end = None if epochs is None else finite_samples(sources, epochs)
        self._stream = TokenStream([s.dataset for s in sources], files, document_boundaries)
        self._order = Order(sources, seed, bool(shuffle))
        self._states = States(sources, seed, self._seq_len, bool(shuffle))
        self._batches: Iterator[TensorBatch] | None = None
        self._start_is_saved = False
        self._go_to(self._states.start)
        if checkpoint_dir is not None:
            self._interval = whole_number("checkpoint_interval", checkpoint_interval, 1)
            keep = whole_number("checkpoint_keep", checkpoint_keep, 1)
            folder = locations.normalize(os.fspath(checkpoint_dir), "checkpoint_dir")
            if not locations.is_url(folder):
                refuse_mounted_bucket(folder)  # a state appears by a rename
            step = None if resume_step is None else whole_number("resume_step", resume_step, 0)
            self._resume(folder, step)
            if self._share.rank == 0:
                self._resources.saver = Saver(folder, keep)

    @property
    def step(self) -> int:
        """How many whole global batches have been handed out, in this run and earlier ones."""
        return self._start.step + self._rows // self._share.rows

    @property
    def samples(self) -> int:
        """How many samples those held."""
        return self._start.samples + (self.step - self._start.step) * self._share.global_batch

    @property
    def samples_per_epoch(self) -> int:
        """The windows of all the datasets."""
        return self._epoch_samples

    def __len__(self) -> int:
        """The batches of all `epochs`, which are as many on every rank."""
        if self._end is None:
            raise TypeError("an endless TokenLoader has no len; pass epochs")
        share = self._share
        return -(-self._end // share.global_batch) * (share.rows // share.micro_batch)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[TensorBatch]:
        """Start the workers. A second loop goes on where the first one stopped.

        With `epochs` it starts again, unless a state has just been loaded.
        """
        if self._end is not None and self._has_moved:
            self._go_to(self._states.start)
        self._running()
        return self if self._end is None else iter(self.__next__, None)

    def __next__(self) -> TensorBatch:
        batches, saver, share = self._running(), self._resources.saver, self._share
        if saver:
            saver.release()
            saver.raise_failure()
            if not self._start_is_saved:
                saver.start_run(self._saved(self._start))
                self._start_is_saved = True
        self._has_moved = True
        try:
            left = share.micro_batch if self._end is None else self._rows_before(self._end)
            batch = next(batches)
            self._rows += share.micro_batch
        except BaseException:
            self._stop()  # the next call starts anew, at the same batch
            raise
        if left < share.micro_batch:
            batch["labels"][left:] = NO_LABEL
        if saver and self._rows % share.rows == 0 and self.step % self._interval == 0:
            saver.hold(self._saved(self._position()))
        return batch

    def state_dict(self) -> dict[str, Any]:
        """JSON under 4 KB, the same on every rank.

        Between the micro-batches of a step it names that step's start, since a model's
        checkpoint does not hold the gradients of those that went before.
        """
        return self._states.dump(self._position())

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_changes: bool = False
    ) -> None:
        """Go to a state's position, in constant time. A refused state changes nothing."""
        allowed = allow_changes or self._allow_changes
        self._go_to(self._states.load(state_dict, "the loader's state", allowed))

    def close(self) -> None:
        """End the workers, and save the last step if that is due and no exception is passing.

        Dropping the loader, or exiting, ends the workers too, but nothing then tells whether
        the trainer finished that step.
        """
        if self._resources.saver and sys.exception() is None:
            self._resources.saver.release()
        self._batches = None
        self._close()
        if self._resources.saver:
            self._resources.saver.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TokenLoader cannot be pickled or copied; save its state_dict()")

    def _rows_before(self, end: int) -> int:
        """How many rows, from the next batch's first on, are no filler."""
        if self.samples >= end:
            raise StopIteration
        share = self._share
        return max(end - self.samples - share.rank * share.rows - self._rows % share.rows, 0)

    def _position(self) -> Position:
        return Position(self.step, self.samples, self._start.offsets)

    def _go_to(self, position: Position) -> None:
        self._stop()
        if self._resources.saver:
            self._resources.saver.discard()
        self._start, self._rows, self._has_moved = position, 0, False
        self._since, self._start_is_saved = position.step, False

    def _running(self) -> Iterator[TensorBatch]:
        if os.getpid() != self._resources.process:
            raise SettingsError(
                "a TokenLoader serves only the process that made it: a fork, such as a worker of "
                "torch's DataLoader, would repeat its batches. It has num_workers of its own"
            )
        if self._batches is None:
            self._batches = self._start_reading()
        return self._batches

    def _start_reading(self) -> Iterator[TensorBatch]:
        if not self._close.alive:
            raise SettingsError("the loader is closed")
        refuse_second_split(self._share)
        feed = Feed(
            files=self._resources.files,
            stream=self._stream,
            order=self._order,
            share=self._share,
            seq_len=self._seq_len,
            position=self.samples,
            offsets=np.array(self._start.offsets, np.int64),
            skipped_rows=self._rows % self._share.rows,
        )
        # Only now, since a trainer may choose its GPU after it has made the loader.
        batcher = Batcher(self._share.micro_batch, self._shift_labels, self._pin_memory)
        if not self._workers:
            return chain.from_iterable(map(batcher.batches, feed.loads()))
        self._resources.stop_workers()  # those of a start that failed half-way
        self._resources.prefetcher = prefetcher = Prefetcher(self._timeout)
        prefetcher.start(feed, batcher, self._workers)
        return prefetcher.batches()

    def _stop(self) -> None:
        self._batches = None
        self._resources.stop_workers()

    def _run_settings(self) -> dict[str, int]:
        return {"global_batch_size": self._share.global_batch, "interval": self._interval}

    def _saved(self, position: Position) -> _checkpoints.Saved:
        return {**self._states.dump(position), **self._run_settings(), "since": self._since}

    def _resume(self, folder: str, step: int | None) -> None:
        if step == 0:
            _log.info("Loading no loader checkpoint from %s: resume_step is 0", folder)
            return
        found = run_blocking(_checkpoints.find(folder, step))
        if found is None:
            _log.info("No loader checkpoint found at %s; starting from the beginning", folder)
            return
        saved, location, is_newest = found
        self._go_to(self._states.load(saved, location, self._allow_changes))
        if self._run_settings().items() <= saved.items() and not self._states.differences(saved):
            self._since, self._start_is_saved = saved["since"], is_newest
        _log.info("Loaded the loader checkpoint %s; resuming after step %d", location, self.step)


def _cache_folder(cache_dir: Location | None) -> str | None:
    folder = None if cache_dir is None else locations.normalize(os.fspath(cache_dir), "cache_dir")
    if folder and locations.is_url(folder):
        raise SettingsError("cache_dir must be a local folder", "cache_dir")
    return folder
