"""Why the daemon turns a call down. The API gives each an HTTP status."""

from collections.abc import Sequence

from shardmill_workers.errors import ShardmillError


class Refusal(ShardmillError):
    def __init__(self, detail: str, errors: Sequence[tuple[str | None, str]] = ()) -> None:
        super().__init__(detail)
        self.errors = errors
        """Each field at fault, with what is wrong with it."""


class MalformedError(Refusal):
    """The body is not JSON."""


class InvalidError(Refusal):
    """A field or parameter has a wrong value."""


class ForbiddenError(Refusal):
    """A location is not one that this daemon may touch."""


class NoSuchJobError(Refusal):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"there is no job {job_id!r:.80}; it may have expired or been deleted")


class ConflictError(Refusal):
    """The job's state, or another job, stands in the way."""


class BusyError(Refusal):
    """A limit is reached; the same call may work later."""


class StoreUnavailableError(Refusal):
    """The database does not answer; the same call may work later."""
