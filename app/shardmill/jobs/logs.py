"""The daemon's log: one line for each event, with the job's id and without secrets."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

from shardmill._printable import printable
from shardmill.jobs.secrets import HIDDEN, redact

log = logging.getLogger("shardmill")
current_job: ContextVar[str | None] = ContextVar("current_job", default=None)

_PLAIN_PATH = re.compile(r"[\w/.-]*", re.ASCII)
_VALUE = re.compile(r"^([a-z_]+=)?.*")
_PLAIN_PARAMETER = re.compile(r"(wait|state|kind|limit|cursor|parent)=([\w.,]|%2C){0,50}", re.ASCII)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        job_id = getattr(record, "job_id", None) or current_job.get()
        message = record.getMessage()
        if record.name != log.name:
            message = redact(message)
        trace = record.exc_info and redact(self.formatException(record.exc_info))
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


def _hide_what_callers_wrote(record: logging.LogRecord) -> bool:
    """People paste signed URLs and tokens into paths and queries, so only known parts stay."""
    if isinstance(record.args, tuple):
        client, method, target, *rest = record.args
        path, mark, query = str(target).partition("?")
        is_plain = _PLAIN_PATH.fullmatch(path)
        parts = [
            part if _PLAIN_PARAMETER.fullmatch(part) else _VALUE.sub(rf"\1{HIDDEN}", part)
            for part in query.split("&")
            if part
        ]
        record.args = (client, method, path + mark + "&".join(parts) if is_plain else HIDDEN, *rest)
    return True


def configure_logs(level: str, as_json: bool, access: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())
    requests = logging.getLogger("uvicorn.access")
    requests.setLevel(logging.INFO if access else logging.WARNING)
    requests.addFilter(_hide_what_callers_wrote)
