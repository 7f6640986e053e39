"""`shardmill verify`."""

from typing import Annotated, Any

import typer

from shardmill.cli.checkpoint_options import Source, Tag, TensorParallelPatterns
from shardmill.cli.job_command import job_command
from shardmill_workers.checkpoint.requests import VerifyRequest


def _show(result: dict[str, Any]) -> None:
    for damaged in result["damaged"]:
        is_named = damaged["file"] in damaged["problem"]
        print("damaged:", *([] if is_named else [f"{damaged['file']}:"]), damaged["problem"])
    for name in result["missing_files"]:
        print(f"missing: {name}")
    for name in result["non_finite"]:
        print(f"NaN or infinity: {name}")
    for different in result["different"]:
        print(f"different: {different['name']} {different['problem']}")
    if result["ok"]:
        verdict = f"equals {result['converted']}" if result["converted"] else "is sound"
        print(
            f"{result['source']} {verdict}: "
            f"{result['files']:,} files, {result['tensors']:,} tensors"
        )


@job_command(_show)
def command(
    source: Source,
    converted: Annotated[
        str | None,
        typer.Argument(metavar="[CONVERTED]", help="A conversion of SRC, to compare with it."),
    ] = None,
    tag: Tag = None,
    tp_patterns: TensorParallelPatterns = None,
) -> VerifyRequest:
    """Read a whole checkpoint for damage, NaN and infinity, or compare it with its conversion."""
    return VerifyRequest(source=source, converted=converted, tag=tag, tp_patterns=tp_patterns)
