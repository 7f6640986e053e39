"""Plans `preprocess`: scan, draw the order, tokenize, shuffle, write."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from shardmill_workers import storage
from shardmill_workers.corpus import shuffle, sizing
from shardmill_workers.corpus.holdout import Holdout
from shardmill_workers.corpus.output import MOST_SOURCES_RECORDED, DatasetOutput
from shardmill_workers.corpus.reading.records import ReadOptions
from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.corpus.scan import Corpus, Scanner, divide
from shardmill_workers.corpus.scan_task import ScanSettings, ScanWork
from shardmill_workers.corpus.scratch import as_pair
from shardmill_workers.corpus.sources import SourceFinder
from shardmill_workers.corpus.tokenize_phase import tokenize_chunks
from shardmill_workers.corpus.tokenize_task import TokenizeSettings
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel, load_sentence_model
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec, load_spec
from shardmill_workers.errors import ShardmillError, UsageError, name_some
from shardmill_workers.formats.indexed.provenance import Provenance, TokenizerRecord
from shardmill_workers.pipeline.plan import Plan, Run, fingerprint
from shardmill_workers.storage import FileInfo, locations

_TOKENIZER_FIELDS = ("tokenizer", "tokenizer_type", "vocab_file", "merge_file")
_RECORDED_FIELDS = (
    *("no_special_tokens", "append_eod", "split_sentences", "keep_newlines", "lang"),
    *("input_format", "text_unit", "encoding", "split", "skip_bad"),
    *("holdout", "shuffle", "seed", "count", "shard_size"),
)


@dataclass(frozen=True, kw_only=True)
class _PreprocessPlan(Plan):
    request: PreprocessRequest
    options: ReadOptions
    tokenizer: TokenizerSpec
    sentences: SentenceModel | None
    works: tuple[ScanWork, ...]
    files: int
    size: int
    output: DatasetOutput

    def forecast(self) -> dict[str, Any]:
        tokenizer = {key: getattr(self.tokenizer, key) for key in ("name", "vocab_size", "eod_id")}
        return {"input": {"files": self.files, "bytes": self.size}, "tokenizer": tokenizer}

    async def execute(self, run: Run) -> dict[str, Any]:
        request, dtype = self.request, self.tokenizer.dtype
        fast, folder = request.tokenizer_engine == "auto", run.staging.scratch("tokens")
        holdout = Holdout.parse(request.holdout)
        settings = TokenizeSettings(
            self.options, self.tokenizer, self.sentences, holdout, fast, folder
        )
        corpus = await self._scan(run, settings)
        taken = min(corpus.documents, request.count or corpus.documents)
        if request.shuffle:
            order = await shuffle.draw_order(run, corpus.documents, taken, request.seed or 0)
            settings = replace(settings, order=order)
        results = await tokenize_chunks(run, corpus.chunks, settings, corpus.followed)
        stored = [list(found) for found in zip(*(r["outputs"] for r in results), strict=True)]
        empty = [sum(counts) for counts in zip(*(r["empty"] for r in results), strict=True)]
        if request.shuffle:
            stored = await shuffle.sort_runs(run, stored, taken, dtype)
        parts = {
            name: [as_pair(part, dtype) for part in own]
            for name, own in zip(self.output.names, stored, strict=True)
        }
        labels = [{"key": k, "holdout": s} for s in (None, *holdout.names) for k in request.keys]
        for label, pairs in zip(labels, parts.values(), strict=True):
            if not any(pair.tokens for pair in pairs):
                side = f" for {label['holdout'] or 'training'}" if holdout.names else ""
                raise ShardmillError(
                    f"no document to write{side}: {label['key']!r} is empty in all {taken:,} "
                    f"that were read{', or --holdout puts none there' if side else ''}"
                )
        written = zip(labels, await self.output.write(run, parts), empty, strict=True)
        outputs = [{**label, **dataset, "empty": count} for label, dataset, count in written]
        engines = {r["engine"] for r in results} - {None} or {
            ahead["engine"] for some in corpus.followed for ahead in some["ahead"]
        }
        return self._result(corpus, taken, "+".join(sorted(map(str, engines))), outputs)

    async def _scan(self, run: Run, tokenize: TokenizeSettings) -> Corpus:
        request = self.request
        settings = ScanSettings(
            self.options,
            run.staging,
            self.size,
            sizing.tokenizing_bytes(self.size, self.tokenizer.is_bpe),
            "skip" if request.skip_bad else "raise",
        )
        scanner = Scanner(run, self.works, settings)
        if request.count is None or request.shuffle:
            corpus = await scanner.scan_all(None if request.count else tokenize)
        else:
            corpus = await scanner.scan_first(request.count)
        if not corpus.documents:
            cause = f"; {corpus.bad:,} bad, as {corpus.examples[0]}" if corpus.bad else ""
            raise ShardmillError(f"no document was read from {name_some(request.sources)}{cause}")
        if corpus.bad:
            run.warn(f"bad records left out: {corpus.bad:,}; the first is {corpus.examples[0]}")
        if corpus.unfinished_files:
            run.warn(f"files that could not be read to their end: {corpus.unfinished_files:,}")
        if corpus.unchecked:
            run.warn(
                "reading stopped long before the checksum that would show damage in "
                f"{name_some(corpus.unchecked)}"
            )
        if corpus.empty_files:
            run.warn(f"files that hold no document: {corpus.empty_files:,}")
        if corpus.formats["text"] and len(corpus.formats) > 1:
            run.warn(f"files read as plain text, unlike the others: {corpus.formats['text']:,}")
        if request.count and request.count > corpus.documents:
            run.warn(f"--count is {request.count:,}, but there are {corpus.documents:,} documents")
        return corpus

    def _result(
        self, corpus: Corpus, taken: int, engine: str, outputs: list[dict[str, Any]]
    ) -> dict[str, Any]:
        return {
            "documents": sum(output["documents"] for output in outputs),
            "tokens": sum(output["tokens"] for output in outputs),
            "dropped": {
                "empty": taken - sum(o["documents"] for o in outputs[:: len(self.options.keys)]),
                "bad": corpus.bad,
                "unfinished_files": corpus.unfinished_files,
                "examples": corpus.examples,
            },
            "input": {
                "files": self.files,
                "bytes": self.size,
                "formats": dict(corpus.formats),
                "documents": corpus.documents,
                "selected": taken,
            },
            "tokenizer": {
                "name": self.tokenizer.name,
                "engine": engine,
                "vocab_size": self.tokenizer.vocab_size,
                "eod_id": self.tokenizer.eod_id,
                "sentence_model": self.sentences and self.sentences.name,
            },
            "outputs": outputs,
        }


def _records(request: PreprocessRequest, tokenizer: TokenizerSpec) -> dict[str, Provenance]:
    """By each dataset's name: those of the keys, then the same for each holdout."""
    found_by: Any = {
        field: value for field in _TOKENIZER_FIELDS if (value := getattr(request, field))
    }
    made_with = TokenizerRecord(tokenizer.name, tokenizer.identity, tokenizer.vocab_size, found_by)
    options = {field: getattr(request, field) for field in _RECORDED_FIELDS}
    stem, level = (
        locations.name(request.destination),
        "sentence" if request.split_sentences else "document",
    )
    sides, records = Holdout.parse(request.holdout).names, {}
    for side, key in product((None, *sides), request.keys):
        rest, held = f"{stem}_{key}_{level}", {s: f"{stem}_{s}_{key}_{level}" for s in sides}
        if (name := held[side] if side else rest) in records:
            raise UsageError(
                f"--holdout and --json-keys give two datasets the name {name}", "holdout"
            )
        records[name] = Provenance(
            job="preprocess",
            tokenizer=made_with,
            eod_id=tokenizer.eod_id,
            sources=list(request.sources[:MOST_SOURCES_RECORDED]),
            options={"key": key, **options, **({"held_out_of": rest} if side else {})},
            holdouts=[] if side else list(held.values()),
        )
    return records


async def _refuse_file_as_prefix(prefix: str, sources: Sequence[FileInfo]) -> None:
    """`preprocess corpus/*`, with the prefix forgotten, would leave the last file out."""
    if await storage.stat(prefix) and all(file.location != prefix for file in sources):
        raise ShardmillError(
            f"{prefix} is a file, and not among the sources: is the output prefix missing? "
            "If not, choose another"
        )


async def plan_preprocess(request: PreprocessRequest) -> Plan:
    options = ReadOptions(request.keys, request.input_format, request.text_unit, request.encoding)
    finder = SourceFinder(request.split, options)
    files, warnings = await finder.find(request.sources), finder.warnings
    await _refuse_file_as_prefix(request.destination, files)
    tokenizer, sentences = await load_spec(request, warnings), None
    if request.split_sentences:
        sentences = await asyncio.to_thread(
            load_sentence_model, request.lang, request.keep_newlines
        )
    if request.seed is not None and not request.shuffle:
        warnings.append("--seed changes nothing without --shuffle")
    folder, records = locations.parent(request.destination), _records(request, tokenizer)
    output = DatasetOutput(folder, records, tokenizer.dtype, request.shard_bytes)
    size = sum(file.size for file in files)
    settings = replace(request, source=request.sources, json_keys=options.keys, overwrite=False)
    return _PreprocessPlan(
        destination=await output.destination(files, overwrite=request.overwrite),
        fingerprint=fingerprint((settings, tokenizer, sentences), files),
        warnings=tuple(warnings),
        request=request,
        options=options,
        tokenizer=tokenizer,
        sentences=sentences,
        works=tuple(await divide(files, options, sizing.tokenizing_bytes(size, tokenizer.is_bpe))),
        files=len(files),
        size=size,
        output=output,
    )
