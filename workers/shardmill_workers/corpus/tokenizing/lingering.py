"""Keeps a tokenizer in a worker for a moment, for the job's next phase.

Loading one again, and even freeing one, takes as long as tokenizing many megabytes.
"""

import threading
from typing import Any

_SECONDS = 10

_kept: dict[object, Any] = {}


def keep(key: object, value: object) -> None:
    _kept[key] = value
    timer = threading.Timer(_SECONDS, _kept.pop, [key, None])
    timer.daemon = True
    timer.start()


def take(key: object) -> Any:
    return _kept.pop(key, None)
