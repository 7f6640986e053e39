"""Sets documents aside by a hash of their text, so that neither order nor neighbours matter."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from shardmill_workers.errors import UsageError

_PART = re.compile(r"\s*([A-Za-z][A-Za-z0-9-]{0,29})\s*=\s*([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)(%?)\s*")
_MOST_PARTS = 8


@dataclass(frozen=True)
class Holdout:
    names: tuple[str, ...] = ()
    limits: tuple[int, ...] = ()
    """A name takes the hashes below its limit that no earlier name has."""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        parts = [_PART.fullmatch(part) for part in text.split(",")]
        shares = {p[1]: float(p[2]) / (100 if p[3] else 1) for p in parts if p}
        is_whole = len(shares) == len(parts) <= _MOST_PARTS
        if not is_whole or min(shares.values()) <= 0 or sum(shares.values()) >= 1:
            raise UsageError(
                f"--holdout takes up to {_MOST_PARTS} names, each with a share above 0, and less "
                "than 1 in all, as in valid=0.01,test=0.01",
                "holdout",
            )
        names = tuple(sorted(shares))
        return cls(names, tuple(accumulate(int(shares[name] * 2**64) for name in names)))

    def side_of(self, texts: Sequence[str | list[str]]) -> int:
        """0 for the rest, or a name's number from 1. Of a record's keys, the first with text tells.

        Users' validation sets rely on this arithmetic, so it can never change.
        """
        text = next(filter(None, texts), "")
        data = (text if isinstance(text, str) else " ".join(text)).encode()
        drawn = int.from_bytes(hashlib.sha256(data).digest()[:8])
        return next((side for side, limit in enumerate(self.limits, 1) if drawn < limit), 0)
