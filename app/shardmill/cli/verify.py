"""`shardmill verify`."""

from typing import Annotated, Any

import typer

from shardmill.cli.checkpoint_options import (
    ModelKey,
    SourceOrDataset,
    Tag,
    TensorParallelPatterns,
    Tokenizer,
)
from shardmill.cli.dataset_report import show_verification
from shardmill.cli.job_command import job_command
from shardmill_workers.checkpoint.requests import VerifyRequest


def _show(result: dict[str, Any]) -> None:
    if result.get("type") == "dataset":
        show_verification(result)
        return
    for damaged in result["damaged"]:
        is_named = damaged["file"] in damaged["problem"]
        print("damaged:", *([] if is_named else [f"{damaged['file']}:"]), damaged["problem"])
    for name in result["missing_files"]:
        print(f"missing: {name}")
    for name in result["non_finite"]:
        print(f"NaN or infinity: {name}")
    for different in result["different"]:
        print(f"different: {different['name']} {different['problem']}")
    for close in result.get("within_tolerance", ()):
        print(f"within tolerance: {close['name']} {close['problem']}")
    if result["ok"]:
        verdict = f"equals {result['converted']}" if result["converted"] else "is sound"
        print(
            f"{result['source']} {verdict}: "
            f"{result['files']:,} files, {result['tensors']:,} tensors"
        )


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
