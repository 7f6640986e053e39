"""What reading a tensor can find that fails a job: the kind of such a note is its message."""

import json
import re
from collections.abc import Sequence

from shardmill_workers.errors import name_some

_NAMES_SHOWN = 20


def explain_note(message: str, names: Sequence[str]) -> str:
    """Fill in {names}, and {patterns}: a JSON list of regular expressions that match them."""
    alike = dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in names)
    patterns = json.dumps(list(alike)[:_NAMES_SHOWN])
    return message.replace("{patterns}", patterns).replace(
        "{names}", name_some(names, _NAMES_SHOWN)
    )
