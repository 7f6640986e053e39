"""The daemon's log: one line for each event, with the job's id and without secrets."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from shardmill._printable import printable
from shardmill.jobs.refusals import StoreUnavailableError

log = logging.getLogger("shardmill")
current_job: ContextVar[str | None] = ContextVar("current_job", default=None)

_SECRET_NAME = re.compile(r"SECRET|PASSWORD|CONNECTION_STRING|DATABASE_URL|_(TOKEN|KEY|KEY_ID)$")
_SHORTEST_SECRET = 8  # a shorter one would match ordinary words


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the environment's credentials in text that no one has vetted, such as a traceback."""
    from_environment = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in (*secrets, *from_environment):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return text


@contextmanager
def surviving(chore: str) -> Iterator[None]:
    """For one round of a chore that must go on for as long as the daemon does."""
    try:
        yield
    except StoreUnavailableError:
        pass  # the scheduler logs it, once
    except Exception:
        log.exception("%s met an error, and goes on", chore)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._secrets = tuple(secrets)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        job_id = getattr(record, "job_id", None) or current_job.get()
        message = record.getMessage()
        if record.name != log.name:
            message = redact(message, self._secrets)
        trace = record.exc_info and redact(self.formatException(record.exc_info), self._secrets)
        if self._as_json:
            entry = {
                "time": time,
                "level": record.levelname.lower(),
                "logger": record.name,
                "job_id": job_id,
                "message": message,
                "traceback": trace,
            }
            return json.dumps({name: value for name, value in entry.items() if value})
        job = f" job={job_id}" if job_id else ""
        lines = [f"{time} {record.levelname}{job} {message}", *(trace.split("\n") if trace else ())]
        return "\n    ".join(map(printable, lines))


def configure_logs(level: str, as_json: bool, access: bool, secrets: Iterable[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json, secrets))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
    logging.getLogger("uvicorn.access").setLevel(logging.INFO if access else logging.WARNING)
