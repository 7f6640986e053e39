"""`inspect` and `verify` for datasets, whichever program wrote them."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shardmill_workers.corpus import shards
from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec, load_spec
from shardmill_workers.errors import (
    DamagedFileError,
    ShardmillError,
    UsageError,
    VerificationError,
    name_some,
)
from shardmill_workers.formats.indexed import Integers, Pair, StoredDataset, open_dataset
from shardmill_workers.formats.indexed.pair import read_layout
from shardmill_workers.formats.indexed.provenance import RECORD_SUFFIX, read_provenance
from shardmill_workers.pipeline.plan import Advance, FinishedPlan, Phase, Plan, Run, Task

MOST_SHOWN = 100

_SHOWN_TOKENS = 10_000
_TASK_TOKENS = 1 << 26
_BLOCK_TOKENS = 1 << 21
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


class _Span(NamedTuple):
    pair: Pair
    entries: range
    """Documents, sequences or tokens."""


def _spans(pairs: tuple[Pair, ...], count: str, step: int) -> list[Task[_Span]]:
    spans = (
        (number, _Span(pair, entries[at : at + step]))
        for number, pair in enumerate(pairs)
        for entries in [range(getattr(pair, count))]
        for at in entries[::step]
    )
    return [Task(f"{n}@{span.entries.start}", len(span.entries), span) for n, span in spans]


async def _document_starts(pair: Pair, documents: range) -> Integers:
    if not pair.documents:
        return await pair.read_starts(documents.start, documents.stop)
    return await shards.token_starts(
        pair, await pair.read_boundaries(documents.start, documents.stop)
    )


async def _count_lengths(_shared: None, span: _Span, _advance: Advance) -> Counter[int]:
    lengths, counts = np.unique(np.diff(await _document_starts(*span)), return_counts=True)
    return Counter(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))


def _summary(dataset: StoredDataset) -> dict[str, Any]:
    record = dataset.provenance
    tokenizer = record.tokenizer if record else None
    return {
        "type": "dataset",
        "source": dataset.location,
        "dtype": dataset.dtype,
        "documents": sum(pair.texts for pair in dataset.pairs),
        "sequences": dataset.sequences,
        "tokens": dataset.tokens,
        "shards": len(dataset.pairs) if dataset.manifest else None,
        "files": len(dataset.files),
        "bytes": sum(file.size for file in dataset.files),
        "tokenizer": tokenizer and msgspec.to_builtins(tokenizer),
        "eod_id": record.eod_id if record else None,
        "made_by": record and {"job": record.job, "sources": record.sources, **record.options},
    }


@dataclass(frozen=True, kw_only=True)
class _Inspection(Plan):
    dataset: StoredDataset
    shown: list[dict[str, Any]]

    async def execute(self, run: Run) -> dict[str, Any]:
        tasks = _spans(self.dataset.pairs, "texts", 4 * shards.INDEX_BLOCK)
        found: Counter[int] = Counter()
        for some in await run.phase(
            Phase("lengths", "documents", _count_lengths, None, tasks, False)
        ):
            found.update(some)
        lengths = None
        if values := sorted(found):
            ranks = np.cumsum([found[value] for value in values])
            places = {k: ranks.searchsorted(p * ranks[-1] / 100) for k, p in _PERCENTILES.items()}
            mean = round(sum(value * found[value] for value in values) / found.total(), 2)
            lengths = {
                **{k: values[at] for k, at in places.items()},
                "mean": mean,
                "empty": found[0],
            }
        return {**_summary(self.dataset), "lengths": lengths, "shown": self.shown}


async def _tokenizer_of(dataset: StoredDataset, name: str | None) -> TokenizerSpec | None:
    """The one named, or else the record's; either must be the one that made the dataset."""
    recorded = dataset.provenance.tokenizer if dataset.provenance else None
    fields: Any = {"tokenizer": name} if name else recorded and recorded.files
    if not fields:
        return None
    request = PreprocessRequest(source=dataset.location, destination="unused", **fields)
    spec = await load_spec(request if name else request.normalized(), [])
    if recorded and spec.identity != recorded.identity:
        raise ShardmillError(
            f"{spec.name} is not the tokenizer that {dataset.location} was made with, "
            f"{recorded.name} as it then was; name that with --tokenizer"
        )
    return spec


async def _first_documents(dataset: StoredDataset, count: int) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    for pair in dataset.pairs:
        if wanted := min(count - len(shown), pair.texts):
            starts = (await _document_starts(pair, range(wanted))).tolist()
            for start, stop in pairwise(starts):
                ids = await pair.read_tokens(start, min(stop, start + _SHOWN_TOKENS))
                shown.append({"tokens": stop - start, "ids": ids.tolist(), "text": None})
    return shown


async def plan_inspection(location: str, show: int = 0, tokenizer: str | None = None) -> Plan:
    """`show` documents are decoded, by `tokenizer` or the record's. Without one, ids are shown."""
    if not 0 <= show <= MOST_SHOWN:
        raise UsageError(f"--show takes from 0 to {MOST_SHOWN} documents", "show")
    dataset, warnings = await open_dataset(location), []
    shown, spec = await _first_documents(dataset, show), None
    try:
        spec = await _tokenizer_of(dataset, tokenizer) if show or tokenizer else None
    except ShardmillError as error:
        if tokenizer:
            raise
        warnings.append(f"the documents are not decoded: {error}")
    if spec and shown:
        decoder = await asyncio.to_thread(spec.load)
        for document in shown:
            if all(0 <= number < spec.vocab_size for number in document["ids"]):
                document["text"] = decoder.decode(document["ids"], skip_special_tokens=False)
            else:
                warnings.append(f"a document has ids that {spec.name} lacks, and is not decoded")
    return _Inspection(dataset=dataset, shown=shown, warnings=tuple(warnings))


Problem = dict[str, str]


def _problem(file: str, problem: object) -> Problem:
    return {"file": file, "problem": str(problem)}


async def _check_index(_shared: None, pair: Pair, advance: Advance) -> Problem | None:
    """Reading the entries checks each against its neighbours and the size of the data."""
    step = shards.INDEX_BLOCK
    try:
        if await read_layout(pair.index) != pair.layout:
            raise DamagedFileError("it is not the shard that its manifest lists")
        for at in range(0, pair.sequences, step):
            await pair.read_starts(at, min(at + step, pair.sequences))
            advance(min(step, pair.sequences - at))
        for at in range(0, pair.documents, step):
            await pair.read_boundaries(at, min(at + step, pair.documents))
        ends = [int((await pair.read_boundaries(at, at))[0]) for at in (0, pair.documents)]
        if pair.documents and ends != [0, pair.sequences]:
            raise DamagedFileError(
                f"its documents do not hold all its {pair.sequences:,} sequences"
            )
    except DamagedFileError as error:
        return _problem(pair.index.location, error)
    return None


async def _check_ids(
    vocabulary: int | None, span: _Span, advance: Advance
) -> tuple[int, Problem | None]:
    """Return the largest id, and the first that is none."""
    pair, largest = span.pair, 0
    for start in span.entries[::_BLOCK_TOKENS]:
        ids = await pair.read_tokens(start, min(start + _BLOCK_TOKENS, span.entries.stop))
        largest = max(largest, int(ids.max()))
        if ids.min() < 0 or (vocabulary and largest >= vocabulary):
            at = int(((ids < 0) | (ids >= (vocabulary or np.inf))).argmax())
            known = f"a vocabulary of {vocabulary:,}" if vocabulary else "any vocabulary"
            problem = f"token {start + at:,} is {int(ids[at]):,}, which is outside {known}"
            return largest, _problem(pair.data.location, problem)
        advance(len(ids))
    return largest, None


async def _check_ends(eod_id: int, span: _Span, _advance: Advance) -> Problem | None:
    pair, starts = span.pair, await _document_starts(*span)
    numbers = np.flatnonzero(np.diff(starts))
    lasts, done = starts[1:][numbers] - 1, 0
    while done < len(lasts):
        low = int(lasts[done])
        stop = int(lasts.searchsorted(low + _BLOCK_TOKENS))
        ids = (await pair.read_tokens(low, int(lasts[stop - 1]) + 1))[lasts[done:stop] - low]
        if (ids != eod_id).any():
            number = span.entries.start + numbers[done + (ids != eod_id).argmax()]
            return _problem(
                pair.data.location, f"document {number:,} does not end with the end token {eod_id}"
            )
        done = stop
    return None


@dataclass(frozen=True, kw_only=True)
class _Verification(Plan):
    dataset: StoredDataset
    vocabulary: int | None
    problems: tuple[Problem, ...]

    async def execute(self, run: Run) -> dict[str, Any]:
        pairs, summary = self.dataset.pairs, _summary(self.dataset)
        whole = [Task(str(number), pair.sequences, pair) for number, pair in enumerate(pairs)]
        found = await run.phase(Phase("index", "sequences", _check_index, None, whole, False))
        if summary["eod_id"] is not None and not any(found):
            tasks = _spans(pairs, "texts", shards.INDEX_BLOCK)
            found += await run.phase(
                Phase("ends", "documents", _check_ends, summary["eod_id"], tasks, False)
            )
        tasks = _spans(pairs, "tokens", _TASK_TOKENS)
        ids = await run.phase(Phase("ids", "tokens", _check_ids, self.vocabulary, tasks, False))
        problems = filter(None, (*self.problems, *found, *(problem for _, problem in ids)))
        damaged = list({problem["file"]: problem for problem in [*problems][::-1]}.values())[::-1]
        largest = max((largest for largest, _ in ids), default=None)
        checked = {"vocab_size": self.vocabulary, "largest_id": largest}
        return _unless_damaged({**summary, **checked}, damaged)


def _unless_damaged(result: dict[str, Any], damaged: list[Any]) -> dict[str, Any]:
    result = {**result, "ok": not damaged, "damaged": damaged}
    if damaged:
        problems = name_some(f"{found['file']}: {found['problem']}" for found in damaged)
        error = VerificationError(f"verification failed; {problems}")
        error.result = result
        raise error
    return result


async def plan_verification(location: str, tokenizer: str | None = None) -> Plan:
    """The vocabulary is that of `tokenizer`, or the record's."""
    try:
        dataset = await open_dataset(location)
    except DamagedFileError as error:
        result = {"type": "dataset", "source": location}
        return FinishedPlan(result=_unless_damaged(result, [_problem(location, error)]))
    record, problems = dataset.provenance, []
    if record is None and await read_provenance(dataset.location):
        stale = "it describes other files: the dataset was cut, replaced or written anew"
        problems.append(_problem(dataset.location + RECORD_SUFFIX, stale))
    known = await _tokenizer_of(dataset, tokenizer) if tokenizer else record and record.tokenizer
    unknown = "no record names the tokenizer; pass --tokenizer to check the ids against it"
    return _Verification(
        dataset=dataset,
        vocabulary=known.vocab_size if known else None,
        problems=tuple(problems),
        warnings=() if known else (unknown,),
    )
