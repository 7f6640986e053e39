"""What the SDK raises. A job that fails is no exception: its `state` and `error` say so."""

from collections.abc import Mapping

from shardmill_workers.errors import ShardmillError


class DaemonUnreachableError(ShardmillError, ConnectionError):
    """No daemon answered."""


class APIError(ShardmillError):
    """The daemon refused the call. `errors` maps each field at fault to what is wrong with it."""

    _retry_after = 0.0

    def __init__(self, detail: str, status: int = 0, errors: Mapping[str, str] | None = None):
        super().__init__(detail)
        self.detail = detail
        self.status = status
        self.errors = dict(errors or {})
