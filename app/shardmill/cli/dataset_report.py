"""Prints what `inspect` found in a dataset."""

from collections.abc import Iterator
from typing import Any

from shardmill._printable import printable
from shardmill_workers.sizes import format_size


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
        print(f"{label:<16}{printable(str(value))}")
    for number, document in enumerate(result["shown"]):
        cut = f", the first {len(document['ids']):,}" * (len(document["ids"]) < document["tokens"])
        print(f"\nDocument {number} ({document['tokens']:,} tokens{cut})")
        print(document["ids"] if document["text"] is None else document["text"])
