"""Accepts Megatron's argparse spellings beside the positional `SRC... PREFIX`."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardmill_workers.errors import UsageError

Inputs = Annotated[list[str] | None, typer.Option("--input", hidden=True)]
OutputPrefix = Annotated[str | None, typer.Option("--output-prefix", hidden=True)]


def sources_and_prefix(
    paths: list[str] | None, inputs: list[str] | None, prefix: str | None
) -> tuple[tuple[str, ...], str]:
    remaining = list(paths or ())
    if prefix is None and remaining:
        prefix = remaining.pop()
    sources = (*(inputs or ()), *remaining)
    if prefix is None or not sources:
        raise UsageError(
            "name what to read and then the output prefix, SRC... PREFIX, "
            "before any option that takes several words",
            "source",
        )
    return sources, prefix


def _is_key(word: str, args: list[str]) -> bool:
    # A folder may share a key's name, so it counts as a source only while none has been named.
    has_source = not args[0].startswith("-") or any(a.partition("=")[0] == "--input" for a in args)
    is_path = os.path.isfile(word) if has_source else os.path.exists(word)
    return not (word.startswith("-") or "/" in word or "*" in word or is_path)


class SeveralKeysCommand(TyperCommand):
    """Reads `--json-keys a b` as argparse does: up to the next option, or the first path."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if spread[-2:-1] in (["--json-keys"], ["--columns"]) and _is_key(word, args):
                spread.append(spread[-2])
            spread.append(word)
        return super().parse_args(ctx, spread)
