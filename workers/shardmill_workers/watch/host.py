"""What a daemon, or the command line, does for a watch."""

from typing import NamedTuple, Protocol

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import ShardmillError
from shardmill_workers.watch.ledger import Ledger


class TryLaterError(ShardmillError):
    """A job cannot be queued now, though nothing is wrong with it."""


class Outcome(NamedTuple):
    state: str
    detail: str | None = None
    is_storage_error: bool = False


class Host(Protocol):
    async def submit(self, request: ConvertRequest, key: str) -> str:
        """Return the job's id. A key that was given before makes no second job."""

    async def outcome(self, job: str, seconds: float) -> Outcome | None:
        """Wait at most this long for the job's end. None if there is no such job."""

    async def store(self, ledger: Ledger) -> None:
        """Does not return if the watch is no longer this host's."""

    def is_in_use(self, number: int) -> bool:
        """Whether a step's output must stay as it is for now."""
