"""Prints what `inspect` and `verify` found in a dataset."""

from collections.abc import Iterator
from typing import Any

from shardmill_workers.sizes import format_size


def _printable(text: str) -> str:
    """A corpus must not send commands to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, object]]:
    tokenizer, made_by = result["tokenizer"], result["made_by"]
    yield "Dataset", result["source"]
    yield "Documents", f"{result['documents']:,}"
    if result["sequences"] != result["documents"]:
        yield "Sequences", f"{result['sequences']:,}"
    yield "Tokens", f"{result['tokens']:,} of {result['dtype']}"
    yield "Size", f"{format_size(result['bytes'])} in {result['files']:,} files"
    if lengths := result["lengths"]:
        yield "Lengths", ", ".join(f"{name} {value:,}" for name, value in lengths.items())
    named = tokenizer and f"{tokenizer['name']} ({tokenizer['vocab_size']:,} ids)"
    yield "Tokenizer", named or "unknown, as no record names it"
    if result["eod_id"] is not None:
        yield "End token", result["eod_id"]
    if made_by:
        more = ", ..." * (len(made_by["sources"]) > 3)
        yield "Made by", f"{made_by['job']}, from {', '.join(made_by['sources'][:3])}{more}"


def show_inspection(result: dict[str, Any]) -> None:
    for label, value in _rows(result):
        print(_printable(f"{label:<16}{value}"))
    for number, document in enumerate(result["shown"]):
        cut = f", the first {len(document['ids']):,}" * (len(document["ids"]) < document["tokens"])
        print(f"\nDocument {number} ({document['tokens']:,} tokens{cut})")
        print(document["ids"] if document["text"] is None else _printable(document["text"]))


def show_verification(result: dict[str, Any]) -> None:
    for damaged in result["damaged"]:
        is_named = damaged["file"] in damaged["problem"]
        print("damaged:", *([] if is_named else [f"{damaged['file']}:"]), damaged["problem"])
    if result["ok"]:
        counts = f"{result['documents']:,} documents, {result['tokens']:,} tokens"
        print(f"{result['source']} is sound: {counts}, with ids up to {result['largest_id']}")
