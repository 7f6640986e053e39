"""`shardmill merge`."""

from typing import Annotated, Any

import typer

from shardmill.cli.job_command import job_command
from shardmill.cli.megatron_arguments import Inputs, OutputPrefix, sources_and_prefix
from shardmill.cli.options import DryRun
from shardmill_workers.corpus.request import MergeRequest

ShardSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Write pairs of at most this size, such as 20GB, and a manifest."
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier output with this prefix.")
]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_dataset(dataset: dict[str, Any]) -> str:
    counts = [counted(dataset["documents"], "document")]
    if dataset["sequences"] != dataset["documents"]:
        counts.append(counted(dataset["sequences"], "sequence"))
    counts.append(f"{counted(dataset['tokens'], 'token')} ({dataset['dtype']})")
    if dataset["shards"]:
        counts.append(counted(dataset["shards"], "shard"))
    return f"{dataset['prefix']}: {', '.join(counts)}"


def _show(result: dict[str, Any]) -> None:
    print(f"Merged {counted(result['pairs'], 'pair')} into {describe_dataset(result)}")


@job_command(_show)
def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SRC... PREFIX",
            help="Datasets, folders of them or globs, then the dataset to write; "
            "all without .bin or .idx.",
        ),
    ] = None,
    shard_size: ShardSize = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    inputs: Inputs = None,
    output_prefix: OutputPrefix = None,
) -> MergeRequest:
    """Join .bin/.idx pairs into one dataset."""
    source, destination = sources_and_prefix(paths, inputs, output_prefix)
    return MergeRequest(
        source=source,
        destination=destination,
        shard_size=shard_size,
        overwrite=overwrite,
        dry_run=dry_run,
    )
