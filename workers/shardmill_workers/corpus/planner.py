"""Plans `preprocess`: scan, draw the order, tokenize, shuffle, write."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

from shardmill_workers.corpus import shuffle, sizing
from shardmill_workers.corpus.output import Output
from shardmill_workers.corpus.reading.records import ReadOptions
from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.corpus.scan import Corpus, Scanner, divide
from shardmill_workers.corpus.scan_task import ScanSettings, ScanWork
from shardmill_workers.corpus.scratch import as_pair
from shardmill_workers.corpus.sources import SourceFinder, some_of
from shardmill_workers.corpus.tokenize_phase import TokenizeSettings, tokenize_chunks
from shardmill_workers.corpus.tokenizing.sentences import SentenceModel, load_sentence_model
from shardmill_workers.corpus.tokenizing.spec import TokenizerSpec, load_spec
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Plan, Run, fingerprint
from shardmill_workers.storage import locations


@dataclass(frozen=True, kw_only=True)
class _PreprocessPlan(Plan):
    request: PreprocessRequest
    options: ReadOptions
    tokenizer: TokenizerSpec
    sentences: SentenceModel | None
    works: tuple[ScanWork, ...]
    files: int
    size: int
    output: Output

    def forecast(self) -> dict[str, Any]:
        tokenizer = {key: getattr(self.tokenizer, key) for key in ("name", "vocab_size", "eod_id")}
        return {"input": {"files": self.files, "bytes": self.size}, "tokenizer": tokenizer}

    async def execute(self, run: Run) -> dict[str, Any]:
        request, dtype = self.request, self.tokenizer.dtype
        corpus = await self._scan(run)
        taken = min(corpus.documents, request.count or corpus.documents)
        order = None
        if request.shuffle:
            order = await shuffle.draw_order(run, corpus.documents, taken, request.seed or 0)
        fast, folder = request.tokenizer_engine == "auto", run.staging.scratch("tokens")
        settings = TokenizeSettings(
            self.options, self.tokenizer, self.sentences, order, fast, folder
        )
        results = await tokenize_chunks(run, corpus.chunks, settings)
        by_key = [list(found) for found in zip(*(r["outputs"] for r in results), strict=True)]
        for key, stored in zip(request.keys, by_key, strict=True):
            if not any(part["sequences"] for part in stored):
                raise ShardmillError(
                    f"no document to write: {key!r} is empty in all {taken:,} that were read"
                )
        if order:
            by_key = await shuffle.sort_runs(run, by_key, taken, dtype)
        parts = {
            name: [as_pair(part, dtype) for part in stored]
            for name, stored in zip(self.output.names, by_key, strict=True)
        }
        outputs = [
            {"key": key, **dataset, "empty": taken - dataset["documents"]}
            for key, dataset in zip(request.keys, await self.output.write(run, parts), strict=True)
        ]
        if len(outputs) > 1 and any(output["empty"] for output in outputs):
            run.warn("empty texts were dropped, so the keys' datasets may not line up by number")
        engine = "+".join(sorted({result["engine"] for result in results}))
        return self._result(corpus, taken, engine, outputs)

    async def _scan(self, run: Run) -> Corpus:
        request = self.request
        settings = ScanSettings(
            self.options,
            run.staging,
            sizing.task_bytes(self.size),
            "skip" if request.skip_bad else "raise",
        )
        scanner = Scanner(run, self.works, settings)
        if request.count is None or request.shuffle:
            corpus = await scanner.scan_all()
        else:
            corpus = await scanner.scan_first(request.count)
        if not corpus.documents:
            cause = f"; {corpus.bad:,} bad, as {corpus.examples[0]}" if corpus.bad else ""
            raise ShardmillError(f"no document was read from {some_of(request.sources)}{cause}")
        if corpus.bad:
            run.warn(f"bad records left out: {corpus.bad:,}; the first is {corpus.examples[0]}")
        if corpus.unfinished_files:
            run.warn(f"files that could not be read to their end: {corpus.unfinished_files:,}")
        if corpus.unchecked:
            run.warn(
                "reading stopped long before the checksum that would show damage in "
                f"{some_of(corpus.unchecked)}"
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
                "empty": sum(output["empty"] for output in outputs),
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


async def plan_preprocess(request: PreprocessRequest) -> Plan:
    finder = SourceFinder(request.split)
    files, warnings = await finder.find(request.sources), finder.warnings
    tokenizer, sentences = await load_spec(request, warnings), None
    if request.split_sentences:
        sentences = await asyncio.to_thread(
            load_sentence_model, request.lang, request.keep_newlines, warnings
        )
    if request.seed is not None and not request.shuffle:
        warnings.append("--seed changes nothing without --shuffle")
    options = ReadOptions(request.keys, request.input_format, request.text_unit)
    stem, level = locations.name(request.destination), "sentence" if sentences else "document"
    output = Output(
        locations.parent(request.destination),
        tuple(f"{stem}_{key}_{level}" for key in options.keys),
        tokenizer.dtype,
        request.shard_bytes,
    )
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
        works=tuple(await divide(files, options, sizing.task_bytes(size))),
        files=len(files),
        size=size,
        output=output,
    )
