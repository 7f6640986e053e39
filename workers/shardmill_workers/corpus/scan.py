"""The first phase: finds, checks and counts every document, before any time goes into tokens."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardmill_workers import storage
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.corpus.chunks import Chunk
from shardmill_workers.corpus.following import Followed, scan_with_followers
from shardmill_workers.corpus.listing import REQUESTS_AT_ONCE
from shardmill_workers.corpus.reading.compression import HEAD_BYTES
from shardmill_workers.corpus.reading.detection import is_named_json
from shardmill_workers.corpus.reading.pieces import Piece, divisible_format
from shardmill_workers.corpus.reading.records import ReadOptions
from shardmill_workers.corpus.scan_task import (
    MOST_EXAMPLES,
    Fault,
    FaultFoundError,
    ScanResult,
    ScanSettings,
    ScanWork,
    scan_pieces,
)
from shardmill_workers.corpus.sizing import pack
from shardmill_workers.corpus.tokenize_task import TokenizeSettings
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.pipeline.plan import Phase, Run, Task
from shardmill_workers.sizes import KIB, MIB
from shardmill_workers.storage import FileInfo, locations

_ALWAYS_EXAMINED_BYTES = 4 * MIB
_FILE_OVERHEAD = 4 * KIB
_PARQUET_PIECES_IN_ONE = 4  # each piece reads the file's footer


def _store_of(piece: Piece) -> tuple[str, ...]:
    location = piece.file.location
    return locations.split_url(location)[:2] if locations.is_url(location) else ()


async def divide(files: Sequence[FileInfo], options: ReadOptions, size: int) -> list[ScanWork]:
    """Cut large files into ranges of about `size`, where they allow it, and gather small ones."""

    async def pieces_of(file: FileInfo) -> list[Piece]:
        found = None
        if file.size > min(size, _ALWAYS_EXAMINED_BYTES):
            head = await storage.read(file, 0, min(file.size, HEAD_BYTES))
            found = divisible_format(bytes(head), file.location, options)
        if found is None:
            return [Piece(file, 0, file.size)]
        count = -(-file.size // (size * (_PARQUET_PIECES_IN_ONE if found == "parquet" else 1)))
        cuts = [file.size * number // count for number in range(count + 1)]
        return [Piece(file, cuts[at], cuts[at + 1], found) for at in range(count)]

    pieces = [p for some in await map_bounded(pieces_of, files, REQUESTS_AT_ONCE) for p in some]
    groups = pack(
        pieces,
        lambda piece: piece.file.size + _FILE_OVERHEAD,
        size,
        kind=lambda piece: piece if piece.format else _store_of(piece),
    )
    # One file named twice gives equal ranges, which must not share a task.
    groups = [one for g in groups for one in ([[p] for p in g] if g[0].format else [g])]
    return [ScanWork(str(number), tuple(group)) for number, group in enumerate(groups)]


@dataclass
class Corpus:
    """What the scan found."""

    chunks: list[Chunk] = field(default_factory=list)
    documents: int = 0
    bad: int = 0
    unfinished_files: int = 0
    empty_files: int = 0
    examples: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    followed: list[Followed] = field(default_factory=list)
    formats: Counter[str] = field(default_factory=Counter)


def _describe(fault: Fault, lines_before: int) -> str:
    place = f", {fault['unit']} {fault['line'] + lines_before}" if fault["line"] else ""
    return f"{fault['location']}{place}: {fault['reason']}"


class Scanner:
    def __init__(self, run: Run, works: Sequence[ScanWork], settings: ScanSettings) -> None:
        self._run, self._works, self._settings = run, works, settings
        self._corpus = Corpus()
        self._lines_before = 0

    async def scan_all(self, tokenize: TokenizeSettings | None) -> Corpus:
        """Given `tokenize`, idle workers begin with that."""
        try:
            if tokenize is None:
                results = await self._phase("scan", self._works, self._settings)
            else:
                results, self._corpus.followed = await scan_with_followers(
                    self._run, self._works, self._settings, tokenize
                )
        except FaultFoundError as error:
            raise await self._locate(int(error.task), error.fault) from None
        for work, result in zip(self._works, results, strict=True):
            self._add(work, result)
        return self._corpus

    async def scan_first(self, count: int) -> Corpus:
        """Read in growing waves, no further than needed. Later records may be anything."""
        on_bad = self._settings.on_bad if self._settings.on_bad == "skip" else "stop"
        corpus, done, wave, width = self._corpus, 0, 0, 1
        while done < len(self._works) and corpus.documents < count:
            wave += 1
            works = [replace(w, name=f"{w.name}.{wave}") for w in self._works[done : done + width]]
            settings = replace(self._settings, on_bad=on_bad, limit=count - corpus.documents)
            results = await self._phase("scan" if wave == 1 else f"scan {wave}", works, settings)
            width *= 4
            for work, result in zip(works, results, strict=True):
                room = count - corpus.documents
                if work is not works[0] and result["bad"] and result["documents"] >= room:
                    width = 1  # once more, to learn which bad records come before the last one
                    break
                self._add(work, result, room)
                done += 1
                if corpus.documents == count:
                    break
        return corpus

    async def _phase(
        self, name: str, works: Sequence[ScanWork], settings: ScanSettings
    ) -> list[ScanResult]:
        tasks = [Task(w.name, w.size, w) for w in works]
        return await self._run.phase(Phase(name, "bytes", scan_pieces, settings, tasks))

    async def _locate(self, failed: int, fault: Fault) -> DamagedFileError:
        """Count the lines before a range, where an earlier fault may turn up instead."""
        first = failed
        while self._works[first].pieces[0].is_lines and self._works[first].pieces[0].start:
            first -= 1
        if works := self._works[first:failed]:
            settings = replace(self._settings, on_bad="stop")
            for work, result in zip(
                works, await self._phase("find the line", works, settings), strict=True
            ):
                self._add(work, result)
        return self._failure(fault, self._lines_before)

    def _failure(self, fault: Fault, lines_before: int) -> DamagedFileError:
        leaves_out = "what cannot be read" if fault["ends_file"] else "such records"
        remedy = f"--skip-bad leaves out {leaves_out}"
        is_first = fault["line"] + lines_before == 1 and "JSON" in fault["reason"]
        if is_first and not is_named_json(fault["location"]):
            remedy = f"If it is plain text, pass --input-format text; if not, {remedy}"
        return DamagedFileError(f"{_describe(fault, lines_before)}. {remedy}")

    def _add(self, work: ScanWork, result: ScanResult, room: int | None = None) -> None:
        corpus, piece = self._corpus, work.pieces[0]
        if not (piece.is_lines and piece.start):
            self._lines_before = 0
        if result["bad"] and self._settings.on_bad != "skip":
            raise self._failure(result["examples"][0], self._lines_before)
        for fault in result["examples"]:
            if len(corpus.examples) < MOST_EXAMPLES * (2 if fault["ends_file"] else 1):
                ending = " (the rest of the file is left out)" if fault["ends_file"] else ""
                corpus.examples.append(_describe(fault, self._lines_before) + ending)
        long_records = [
            (corpus.documents + number, _describe(place, self._lines_before))
            for number, place in result["long_records"]
        ]
        self._lines_before += result["lines"]
        corpus.bad += result["bad"]
        corpus.unfinished_files += result["unfinished"]
        corpus.empty_files += result["empty_files"]
        corpus.unchecked += result["unchecked"]
        corpus.formats.update(result["formats"])
        last = corpus.documents + (result["documents"] if room is None else room)
        for chunk in _chunks(piece, result):
            if documents := min(chunk.documents, last - corpus.documents):
                low, high = (
                    bisect_left(long_records, (corpus.documents + n,)) for n in (0, documents)
                )
                notes = tuple(note for _, note in long_records[low:high])
                corpus.chunks.append(replace(chunk, documents=documents, long_records=notes))
                corpus.documents += documents


def _chunks(piece: Piece, result: ScanResult) -> list[Chunk]:
    if piece.is_lines:
        return [Chunk(piece, result["documents"], piece.stop - piece.start)]
    return [
        Chunk(Piece(FileInfo(**s["file"]), 0, s["file"]["size"]), s["documents"], s["size"])
        for s in result["spools"]
    ]
