"""`shardmill convert`."""

import shlex
from typing import Annotated, Any

import typer

from shardmill.cli.checkpoint_options import ModelKey, Source, Tag, TensorParallelPatterns
from shardmill.cli.job_command import job_command
from shardmill.cli.options import DryRun
from shardmill.cli.terminal import tell
from shardmill_workers.checkpoint.requests import ConvertRequest, Format, WeightType
from shardmill_workers.errors import name_some
from shardmill_workers.sizes import format_size

_ZERO = "To resume"
_WEIGHTS = "With --format hf, safetensors or torch"
_MEGATRON = "With --format megatron; by default the source's"


def _flag(name: str, description: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=description, rich_help_panel=panel)


def _value(metavar: str, description: str, panel: str) -> Any:
    return typer.Option(metavar=metavar, help=description, rich_help_panel=panel)


def _summary(result: dict[str, Any]) -> list[str]:
    if not result["converted"]:
        return ["Nothing to convert."]
    lines = [
        f"Converted {result['source']} to {result['format']}: {result['destination']} "
        f"({result['files']:,} files, {format_size(result['bytes'])}, "
        f"{result['stats']['seconds']:.1f} s)"
    ]
    if left_out := result.get("left_out"):
        lines.append(f"Not carried over: {name_some(left_out)}.")
    if flags := result.get("megatron_flags"):
        lines.append(f"Run Megatron with: {shlex.join(flags)}")
    if batch := result.get("batch"):
        lines.append(
            f"For the global batch of {batch['global']} on {result['dp']} ranks, use a micro-batch "
            f"of {batch['micro']} and {batch['accumulation']} accumulation step(s)."
        )
    return lines


def show(result: dict[str, Any]) -> None:
    """With --if-needed, standard output is the folder alone, for a script to capture."""
    for line in _summary(result):
        (tell if result["if_needed"] else print)(line)
    if result["if_needed"]:
        print(result["folder"])


@job_command(show)
def command(
    source: Source,
    destination: Annotated[
        str, typer.Argument(metavar="DST", help="The folder to write; {step} is the step.")
    ],
    format: Annotated[Format, typer.Option(help="What to write.")] = "universal",
    tag: Tag = None,
    model_key: ModelKey = None,
    tp_patterns: TensorParallelPatterns = None,
    bundle: Annotated[
        bool, _flag("--bundle", "Bring the framework's own files along, in its folder layout.")
    ] = False,
    if_needed: Annotated[
        bool, _flag("--if-needed", "Skip the work if SRC fits or DST is done; print the folder.")
    ] = False,
    overwrite: Annotated[bool, _flag("--overwrite", "Replace an earlier output in DST.")] = False,
    dry_run: DryRun = False,
    allow_loader_faults: Annotated[
        bool,
        _flag(
            "--allow-loader-faults", "universal: write it even if DeepSpeed will resume wrongly."
        ),
    ] = False,
    bare: Annotated[
        bool, _flag("--bare", "universal: write the flat tensors that old stage-3 loaders need.")
    ] = False,
    dp: Annotated[int | None, _value("N", "zero, verl: the number of ranks.", _ZERO)] = None,
    stage: Annotated[
        int | None, _value("1|2|3", "zero, universal: the new ZeRO stage.", _ZERO)
    ] = None,
    set_latest: Annotated[
        bool, _flag("--set-latest", "zero: point an existing `latest` at DST.", _ZERO)
    ] = False,
    dtype: Annotated[
        WeightType | None,
        typer.Option(help="Default: fp32; for hf, the model's.", rich_help_panel=_WEIGHTS),
    ] = None,
    max_shard_size: Annotated[
        str | None, _value("SIZE", "The largest file. Default: 5GB.", _WEIGHTS)
    ] = None,
    trainable_only: Annotated[
        bool, _flag("--trainable-only", "Only trained weights; for LoRA, an adapter.", _WEIGHTS)
    ] = False,
    strip_prefix: Annotated[
        str | None, _value("TEXT", "Cut this from the start of names. Also for dcp.", _WEIGHTS)
    ] = None,
    merge_lora: Annotated[
        bool, _flag("--merge-lora", "Add a LoRA adapter into its base model.", _WEIGHTS)
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_FOLDER", help="The config and tokenizer, if SRC has none."),
    ] = None,
    lr: Annotated[float | None, _value("RATE", "The new run's --lr.", _MEGATRON)] = None,
    min_lr: Annotated[float | None, _value("RATE", "Its --min-lr.", _MEGATRON)] = None,
    ep: Annotated[int | None, _value("N", "Its expert-parallel size.", _MEGATRON)] = None,
) -> ConvertRequest:
    """Convert a checkpoint: to resume on other GPUs or in another framework, or to publish it."""
    return ConvertRequest(**locals())
