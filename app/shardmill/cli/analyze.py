"""`shardmill analyze`."""

import json
import sys
from itertools import pairwise
from typing import Annotated, Any

import typer

from shardmill.cli.job_command import job_command
from shardmill.cli.options import DryRun
from shardmill_workers.analysis.request import DEFAULT_METRICS, AnalyzeRequest

_BAR_WIDTH = 40


def _histogram_lines(edges: list[int], counts: list[int]) -> list[str]:
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    labels = [
        f"{low:,}" if high - low == 1 else f"{low:,} to {high - 1:,}"
        for low, high in pairwise(edges)
    ]
    width, tallest = max(map(len, labels)), max(counts)
    # Rounded up, so that only an empty bin has no bar.
    bars = [block * -(-count * _BAR_WIDTH // tallest) for count in counts]
    return [
        f"  {label:>{width}} | {bar:<{_BAR_WIDTH}} {count:,}"
        for label, bar, count in zip(labels, bars, counts, strict=True)
    ]


def _show(result: dict[str, Any]) -> None:
    samples = result["samples"]
    length = f" of {samples['seq_len']:,} tokens" if samples["seq_len"] else ""
    print(f"Analyzed {samples['count']:,} {samples['numbering']}{length}: {result['destination']}")
    for name, metric in result["metrics"].items():
        counted = "entries" if "total" in metric else "samples"
        print(
            f"\n{name}: {metric['count']:,} {counted}, from {metric['min']:,} to "
            f"{metric['max']:,}, mean {metric['mean']:,.2f}"
        )
        print("  " + "  ".join(f"p{at} {value:,}" for at, value in metric["percentiles"].items()))
        print(*_histogram_lines(**metric["histogram"]), sep="\n")
    if result["deepspeed_config"]:
        print("\nFor DeepSpeed's config:")
        print(json.dumps(result["deepspeed_config"], indent=2))


@job_command(_show)
def command(
    source: Annotated[
        str, typer.Argument(metavar="PREFIX", help="The dataset, without .bin or .idx.")
    ],
    destination: Annotated[str, typer.Argument(metavar="DST", help="The folder to write.")],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Joined by commas: seqlen, total_vocab_freq, vocab_rarity, "
            "seqlen_vocab_rarity, or a plug-in's.",
            show_default=",".join(DEFAULT_METRICS),
        ),
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option(help="Measure windows of this many tokens, as TokenLoader cuts them."),
    ] = None,
    pad_id: Annotated[
        int | None, typer.Option(help="A token that the built-in metrics leave out.")
    ] = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(help="The length of the table of frequencies.", show_default="highest id + 1"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier analysis in DST.")
    ] = False,
    dry_run: DryRun = False,
) -> AnalyzeRequest:
    """Index a dataset's samples by difficulty, for curriculum learning."""
    metrics = metrics or list(DEFAULT_METRICS)
    return AnalyzeRequest(**locals())
