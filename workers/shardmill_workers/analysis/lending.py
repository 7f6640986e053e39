"""A Python caller's datasets and functions, which need not pickle.

Tasks carry only a key, and find the objects in the caller's process or in a fork of it.
"""

import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardmill_workers.analysis.metrics import Metric


@dataclass(frozen=True)
class Loan:
    metrics: Mapping[str, Metric]
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    tokens_key: str | int | None


_loans: dict[str, tuple[int, Loan]] = {}


@contextmanager
def lend(loan: Loan) -> Iterator[str]:
    key = uuid.uuid4().hex
    _loans[key] = os.getpid(), loan
    try:
        yield key
    finally:
        del _loans[key]


def borrow(key: str) -> Loan:
    lender, loan = _loans[key]
    if lender != os.getpid() and (torch := sys.modules.get("torch")):
        # A fork has none of OpenMP's threads, and would wait for them for ever.
        torch.set_num_threads(1)
    return loan
