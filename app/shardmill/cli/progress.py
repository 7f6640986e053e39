"""Shows a job's progress and warnings on standard error."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from shardmill._printable import printable
from shardmill.cli.terminal import tell
from shardmill_workers.sizes import format_size

if TYPE_CHECKING:
    from rich.live import Live

_LOG_LINE_SECONDS = 30.0


def format_duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}"


def describe_progress(progress: Mapping[str, Any]) -> str:
    """For example `40%  1.0 GB of 2.5 GB  500.0 MB/s  0:00:03 left`."""
    done, total, unit, rate = (progress[name] for name in ("done", "total", "unit", "rate"))
    if total <= 1:
        return ""
    if unit == "bytes":
        amount, speed = f"{format_size(done)} of {format_size(total)}", format_size(rate)
    else:
        amount, speed = f"{done:,} of {total:,} {unit}", f"{rate:,.0f}"
    parts = [f"{100 * done // total}%", amount]
    if progress["eta_seconds"] is not None:
        parts += [f"{speed}/s", f"{format_duration(progress['eta_seconds'])} left"]
    return "  ".join(parts)


class ProgressDisplay:
    """A bar on a terminal; in a log, a line every half minute."""

    def __init__(self, quiet: bool, bar_after_seconds: float = 0.0) -> None:
        self._quiet = quiet
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._has_bar = is_terminal and os.environ.get("TERM") != "dumb"
        delay = bar_after_seconds if self._has_bar else _LOG_LINE_SECONDS
        self._due = time.monotonic() + delay
        self._live: Live | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._clear()

    def warn(self, warnings: Sequence[str]) -> None:
        """Print those that are new."""
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._clear()
                tell(f"warning: {warning}")

    def show(self, progress: Mapping[str, Any]) -> None:
        if self._quiet or time.monotonic() < self._due:
            return
        if self._has_bar:
            with suppress(OSError):  # the terminal may have closed
                self._draw(progress)
        else:
            tell(f"{progress['phase']}  {describe_progress(progress)}".rstrip())
            self._due = time.monotonic() + _LOG_LINE_SECONDS

    def _draw(self, progress: Mapping[str, Any]) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            console = Console(stderr=True)
            # No thread: the engine forks its workers only while this process has just one.
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            console.show_cursor()  # `kill -9` would leave it hidden
        phase, figures = printable(progress["phase"]), printable(describe_progress(progress))
        room = self._live.console.width - len(phase) - len(figures) - 3
        total = progress["total"] if progress["total"] > 1 else None
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(total, progress["done"], width=min(max(room, 5), 30))
        row.add_row(Text(phase), bar, Text(figures, no_wrap=True))
        self._live.update(row, refresh=True)

    def _clear(self) -> None:
        if self._live is not None:
            with suppress(OSError):
                self._live.stop()
            self._live = None
