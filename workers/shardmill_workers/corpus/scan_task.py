"""One task of the scan: checks and counts the records of some pieces, and spools them if needed."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal, TypedDict

from shardmill_workers.corpus.chunks import LONG_RECORD
from shardmill_workers.corpus.reading.bridge import BLOCK_BYTES, Bridge, SourceFile, pull
from shardmill_workers.corpus.reading.compression import Damage, Unpacker
from shardmill_workers.corpus.reading.pieces import Piece, open_piece
from shardmill_workers.corpus.reading.records import (
    BadFileError,
    BadRecord,
    ReadOptions,
    TextBatch,
    length_of,
)
from shardmill_workers.corpus.spooling import DOCUMENT_OVERHEAD, Spool, Spooler
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Advance, Staging
from shardmill_workers.sizes import MIB, format_size
from shardmill_workers.storage import ByteRange

MOST_EXAMPLES = 20

_FRAME_BYTES = MIB
_COUNTED_BYTES = 16 * MIB
_SMALL_FILE_BYTES = MIB
_SMALL_FILES_AT_ONCE = 32
_MOST_BLANK_BYTES = 16


@dataclass(frozen=True)
class ScanSettings:
    options: ReadOptions
    staging: Staging
    corpus_bytes: int
    chunk_bytes: int
    on_bad: Literal["raise", "stop", "skip"]
    limit: int | None = None
    """Stop after this many documents."""


@dataclass(frozen=True)
class ScanWork:
    name: str
    pieces: tuple[Piece, ...]
    """One range, or any number of whole files."""

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


class Fault(TypedDict):
    location: str
    unit: str
    line: int
    """Within its piece; 0 is the whole file."""
    reason: str
    ends_file: bool


class ScanResult(TypedDict):
    documents: int
    lines: int
    spools: list[Spool]
    bad: int
    examples: list[Fault]
    unfinished: int
    """The files that could not be read to their end."""
    unchecked: list[str]
    """The compressed files that were left long before their checksum."""
    formats: dict[str, int]
    empty_files: int
    long_records: list[tuple[int, Fault]]
    """Each with its number among the documents."""


class FaultFoundError(ShardmillError):
    """Only the job can turn a line of a range into a line of its file."""

    def __init__(self, task: str, fault: Fault) -> None:
        super().__init__(task, fault)
        self.task, self.fault = task, fault


def _sources(pieces: tuple[Piece, ...], bridge: Bridge) -> Iterator[SourceFile]:
    """Small files are fetched several at a time, and ahead of their turn."""
    small = [
        ByteRange(piece.file, 0, piece.file.size)
        for piece in pieces
        if piece.format is None and 0 < piece.file.size <= _SMALL_FILE_BYTES
    ]
    step = _SMALL_FILES_AT_ONCE
    groups = (small[at : at + step] for at in range(0, len(small), step))
    contents = (content for group in bridge.read_each(groups, 2) for content in group)
    for piece in pieces:
        is_small = piece.format is None and 0 < piece.file.size <= _SMALL_FILE_BYTES
        yield SourceFile(piece.file, bridge, next(contents) if is_small else None)


def _refuse_column(only: TextBatch, piece: Piece) -> None:
    """`Dataset.to_dict` and pandas save a whole table as one record, with a list for each key."""
    is_whole_file = piece.format is None or only.size + _MOST_BLANK_BYTES >= piece.file.size
    if is_whole_file and all(isinstance(c[0], list) and len(c[0]) > 1 for c in only.columns):
        raise ShardmillError(
            f"{piece.file.location} is one record with a list of {len(only.columns[0][0]):,} "
            "texts. If they are documents, save them as a list or as JSON Lines; if they are one "
            "document's sentences, pass --input-format json"
        )


class _Scan:
    def __init__(self, settings: ScanSettings, work: ScanWork, damaged: dict[str, Damage]) -> None:
        """`damaged` holds what earlier passes found, by location, and gains what this one finds."""
        self._settings, self._work, self._damaged = settings, work, damaged
        self._is_over = False
        self._formats: Counter[str] = Counter()
        self.bytes_read = 0
        self.result = ScanResult(
            documents=0,
            lines=0,
            spools=[],
            bad=0,
            examples=[],
            unfinished=0,
            unchecked=[],
            formats={},
            empty_files=0,
            long_records=[],
        )

    def frames(self, bridge: Bridge) -> Generator[TextBatch, None, None]:
        """Yield the good documents as they are read."""
        is_spooled, frame_bytes = not self._work.pieces[0].is_lines, _COUNTED_BYTES
        if is_spooled:  # a spool ends only between frames
            frame_bytes = min(max(self._settings.chunk_bytes // 8, BLOCK_BYTES // 2), _FRAME_BYTES)
        waiting = TextBatch([[] for _ in self._settings.options.keys])
        for piece, source in zip(self._work.pieces, _sources(self._work.pieces, bridge)):  # noqa: B905
            for batch in self._good_batches(piece, source):
                waiting.size += max(batch.size, DOCUMENT_OVERHEAD * batch.documents)
                for column, more in zip(waiting.columns, batch.columns, strict=True):
                    column += more if is_spooled else [""] * len(more)
                if waiting.size >= frame_bytes:
                    self.bytes_read = bridge.bytes_taken
                    yield waiting
                    waiting = TextBatch([[] for _ in self._settings.options.keys])
            if self._is_over:
                break
        self.result["formats"] = dict(self._formats)
        self.bytes_read = bridge.bytes_taken
        yield waiting

    def _good_batches(self, piece: Piece, source: SourceFile) -> Iterator[TextBatch]:
        result, unit, location = self.result, "line", piece.file.location
        before = result["documents"], result["bad"]
        unpacker, failure = Unpacker(self._damaged.get(location)), None
        last = None
        try:
            found, batches = open_piece(piece, source, self._settings.options, unpacker)
            unit = "row" if found in ("parquet", "arrow") else "line"
            for batch in batches:
                result["lines"], last = batch.last_line, batch if batch.documents else last
                yield self._accept(batch, piece, unit)
                if self._is_over:
                    break
        except BadFileError as error:
            failure = error
        is_single = result["documents"] == before[0] + 1 and not self._is_over
        if last and is_single and unit == "line" and self._settings.options.input_format == "auto":
            _refuse_column(last, piece)
        if result["documents"] > before[0]:
            if not piece.start:
                self._formats[found] += 1
            if damage := unpacker.find_damage():
                self._damaged[location] = damage
                failure = failure or BadFileError(damage.reason)
            if unpacker.is_unchecked:
                result["unchecked"].append(location)
        if failure is not None:
            result["unfinished"] += 1
            self._reject(piece, unit, BadRecord(failure.line or 0, str(failure), 0), ends_file=True)
        if piece.format is None and before == (result["documents"], result["bad"]):
            result["empty_files"] += 1

    def _accept(self, batch: TextBatch, piece: Piece, unit: str) -> TextBatch:
        limit, taken = self._settings.limit, batch.documents
        room = taken + 1 if limit is None else limit - self.result["documents"]
        for bad in batch.bad:
            if bad.documents_before < room and not self._is_over:
                self._reject(piece, unit, bad, ends_file=False)
                if self._is_over:
                    taken = bad.documents_before
        if taken >= room:
            taken, self._is_over = room, True
        if taken and batch.size >= LONG_RECORD:
            size = f"a record of about {format_size(batch.size)}"
            place = Fault(
                location=piece.file.location,
                unit=unit,
                line=batch.long_line,
                reason=size,
                ends_file=False,
            )
            own = max(range(taken), key=lambda at: sum(length_of(c[at]) for c in batch.columns))
            self.result["long_records"].append((self.result["documents"] + own, place))
        self.result["documents"] += taken
        return TextBatch([column[:taken] for column in batch.columns], size=batch.size)

    def _reject(self, piece: Piece, unit: str, bad: BadRecord, *, ends_file: bool) -> None:
        fault = Fault(
            location=piece.file.location,
            unit=unit,
            line=bad.line,
            reason=bad.reason,
            ends_file=ends_file,
        )
        if self._settings.on_bad == "raise":
            raise FaultFoundError(self._work.name, fault)
        self._is_over = self._settings.on_bad == "stop"
        self.result["bad"] += 1
        # The loss of a file's end is reported even when many single records were bad before it.
        if self.result["unfinished" if ends_file else "bad"] <= MOST_EXAMPLES:
            self.result["examples"].append(fault)


async def _spool(scan: _Scan, spooler: Spooler | None, advance: Advance) -> None:
    reported = 0
    async with aclosing(pull(scan.frames)) as frames:
        async for frame in frames:
            if spooler and frame.documents:
                await spooler.add(frame)
            advance(scan.bytes_read - reported, documents=frame.documents)
            reported = scan.bytes_read


def spool_stem(settings: ScanSettings, work: ScanWork, attempt: int = 0) -> str:
    return settings.staging.scratch(f"text/{work.name}-{attempt}")


async def scan_pieces(settings: ScanSettings, work: ScanWork, advance: Advance) -> ScanResult:
    """An archive's damage shows only after its documents were taken, so it costs another pass."""
    damaged: dict[str, Damage] = {}
    while True:
        scan, known = _Scan(settings, work, damaged), len(damaged)
        stem = spool_stem(settings, work, known)
        async with aclosing(Spooler(stem, settings.chunk_bytes, settings.corpus_bytes)) as spooler:
            await _spool(scan, None if work.pieces[0].is_lines else spooler, advance)
            scan.result["spools"] = await spooler.finish()
        if len(damaged) == known or settings.on_bad != "skip":
            return scan.result
        advance(0, documents=-scan.result["documents"])
