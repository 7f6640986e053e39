"""`shardmill inspect`."""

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
from shardmill.cli.dataset_report import show_inspection
from shardmill.cli.job_command import job_command
from shardmill_workers.checkpoint.requests import InspectRequest
from shardmill_workers.errors import name_some
from shardmill_workers.sizes import format_size

_PARALLEL = {"dp": "data", "tp": "tensor", "pp": "pipeline", "ep": "expert"}


def _contents(result: dict[str, Any]) -> Iterator[tuple[str, object]]:
    optimizer = result["optimizer"]
    states = ", ".join(optimizer["states"]) or "no states"
    yield "Optimizer", f"{optimizer['name'] or 'unknown'} ({states})"
    for index, group in enumerate(optimizer["groups"]):
        shown = (f"{key} {group[key]}" for key in ("lr", "weight_decay") if key in group)
        yield f"  group {index}", ", ".join(shown)
    yield "Parameters", f"{result['parameters']:,} in {result['tensor_count']:,} tensors"
    yield "Padding", f"{result['padding']:,} elements"
    if result["frozen"]:
        yield "Frozen", f"{result['frozen_parameters']:,}: {name_some(result['frozen'], 4)}"
    if result["excludes_frozen"]:
        yield "Frozen", "left out when it was saved"
    yield "Buffers", name_some(result["buffers"], 4)
    yield "Tied", name_some((f"{name} = {stored}" for name, stored in result["tied"].items()), 4)
    for format, size in result["outputs"].items():
        yield f"As {format}", "not possible" if size is None else format_size(size)


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield "Checkpoint", result["source"]
    yield "Framework", result.get("framework")
    yield "DeepSpeed", result["deepspeed_version"]
    yield "Step", result["step"]
    yield "ZeRO stage", result["stage"]
    yield "Layout", result["layout"]
    yield "Parallel sizes", ", ".join(f"{n} {result[k]}" for k, n in _PARALLEL.items() if result[k])
    yield "Size", f"{format_size(result['bytes'])} in {result['files']:,} files"
    yield "Missing files", name_some(result["missing_files"], 20) or "none"
    if result["optimizer"]:
        yield from _contents(result)


def _show(result: dict[str, Any]) -> None:
    if result.get("type") == "dataset":
        show_inspection(result)
        return
    for label, value in _rows(result):
        if value not in (None, ""):
            print(f"{label:<16}{printable(str(value))}")
    if tensors := result.get("tensors"):
        names = [printable(tensor["name"]) for tensor in tensors]
        width = max(map(len, names))
        print()
        for name, tensor in zip(names, tensors, strict=True):
            described = f"{tensor['role']:<8} {tensor['dtype']:<9} {tensor['shape']}"
            print(f"{name:<{width}}  {described}")


@job_command(_show)
def command(
    source: SourceOrDataset,
    tag: Tag = None,
    model_key: ModelKey = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    tp_patterns: TensorParallelPatterns = None,
    show: Annotated[int, typer.Option(metavar="N", help="Decode N documents of a dataset.")] = 0,
    tokenizer: Tokenizer = None,
) -> InspectRequest:
    """Describe a checkpoint or a dataset, from its metadata alone."""
    return InspectRequest(**locals())
