"""The filters of a list of jobs, and the index that serves those by label and by source."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from shardmill.jobs.job_view import SUMMARY_COLUMNS
from shardmill.jobs.tables import job_terms, jobs

_DEEPEST_FOLDER = 64


@dataclass(frozen=True)
class JobFilter:
    states: frozenset[str] = frozenset()
    kinds: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    """A job must have each: `NAME=VALUE`, or `NAME` with any value."""
    source: str | None = None
    """A normalized location that a source of the job is, or lies below."""
    parent: str | None = None


def _term(kind: str, text: str) -> int:
    """Stored, so a change here needs a migration. A path itself may be too long for an index."""
    digest = hashlib.blake2b(json.dumps([kind, text]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _places(source: str) -> Iterator[str]:
    yield source.rstrip("/")
    names = source.split("/", _DEEPEST_FOLDER)
    for depth in range(1, len(names)):
        yield "/".join(names[:depth])


def term_rows(
    seq: int, request: Mapping[str, Any], labels: Mapping[str, str]
) -> list[dict[str, int]]:
    """The rows of `job_terms` by which a job is found."""
    source = request.get("source")
    sources = source if isinstance(source, list) else [source]
    places = {place for each in sources if isinstance(each, str) for place in _places(each)}
    terms = {_term("source", place) for place in places}
    for name, value in labels.items():
        terms |= {_term("label", name), _term("label", f"{name}={value}")}
    return [{"seq": seq, "term": term} for term in terms]


@lru_cache(maxsize=256)  # building a query costs more than running it
def page_query(wanted: JobFilter) -> sa.Executable:
    """Takes `before` and `limit`."""
    query = sa.select(jobs.c.seq, *jobs.c[SUMMARY_COLUMNS])
    for column, values in ((jobs.c.state, wanted.states), (jobs.c.kind, wanted.kinds)):
        if values:
            query = query.where(column.in_([sa.literal(each) for each in sorted(values)]))
    if wanted.parent is not None:
        query = query.where(jobs.c.parent == wanted.parent)
    terms = [] if wanted.source is None else [_term("source", wanted.source.rstrip("/"))]
    order: sa.ColumnElement[int] = jobs.c.seq
    for term in [*terms, *(_term("label", label) for label in sorted(wanted.labels))]:
        found = job_terms.alias()
        query = query.join(found, (found.c.seq == jobs.c.seq) & (found.c.term == term))
        order = found.c.seq  # so that its index gives the order, and the search can stop early
    query = query.where(order < sa.bindparam("before"))
    return query.order_by(order.desc()).limit(sa.bindparam("limit", type_=sa.Integer))
