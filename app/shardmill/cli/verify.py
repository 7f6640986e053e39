"""`shardmill verify`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from shardmill._printable import printable
from shardmill.cli.checkpoint_options import (
    ModelKey,
    SourceOrDataset,
    Tag,
    TensorParallelPatterns,
    Tokenizer,
)
from shardmill.cli.job_command import job_command
from shardmill_workers.checkpoint.requests import VerifyRequest


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for damaged in result["damaged"]:
        is_named = damaged["file"] in damaged["problem"]
        place = "" if is_named else f"{damaged['file']}: "
        yield f"damaged: {place}{damaged['problem']}"
    if result.get("type") == "dataset":
        if result["ok"]:
            counts = f"{result['documents']:,} documents, {result['tokens']:,} tokens"
            yield f"{result['source']} is sound: {counts}, with ids up to {result['largest_id']}"
        return
    for name in result["missing_files"]:
        yield f"missing: {name}"
    for name in result["non_finite"]:
        yield f"NaN or infinity: {name}"
    for different in result["different"]:
        yield f"different: {different['name']} {different['problem']}"
    for close in (closes := result.get("within_tolerance", ())):
        yield f"within tolerance: {close['name']} {close['problem']}"
    if result["ok"]:
        likeness = "is close to" if closes else "equals"
        verdict = f"{likeness} {result['converted']}" if result["converted"] else "is sound"
        counts = f"{result['files']:,} files, {result['tensors']:,} tensors"
        yield f"{result['source']} {verdict}: {counts}"


def _show(result: dict[str, Any]) -> None:
    for line in _lines(result):
        print(printable(line))


@job_command(_show)
def command(
    source: SourceOrDataset,
    converted: Annotated[
        str | None,
        typer.Argument(metavar="[CONVERTED]", help="A checkpoint of any format, to compare."),
    ] = None,
    tag: Tag = None,
    model_key: ModelKey = None,
    tp_patterns: TensorParallelPatterns = None,
    tokenizer: Tokenizer = None,
    atol: Annotated[float, typer.Option(help="Let values differ by this much.")] = 0,
    rtol: Annotated[float, typer.Option(help="And by this share of SRC's values.")] = 0,
) -> VerifyRequest:
    """Read a whole checkpoint or dataset for damage, or compare two checkpoints."""
    return VerifyRequest(**locals())
