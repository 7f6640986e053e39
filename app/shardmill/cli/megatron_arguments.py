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


def _is_key(word: str) -> bool:
    return not (word.startswith("-") or "/" in word or "*" in word or os.path.isfile(word))


def _spread(args: list[str], repeats: dict[int, str]) -> list[str]:
    return [
        part for at, word in enumerate(args) for part in (repeats.get(at), word) if part is not None
    ]


class SeveralKeysCommand(TyperCommand):
    """Reads `--json-keys a b` as argparse does: up to the next option, or the first path.

    A word that also names a folder is a key, unless no source would be left. A wrong guess then
    fails on a missing key, where the opposite one would mix another folder into the corpus.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeats: dict[int, str] = {}
        """The option to repeat before the word at each place."""
        for at in range(2, len(args)):
            option = repeats.get(at - 1, args[at - 2])
            if option in ("--json-keys", "--columns") and _is_key(args[at]):
                repeats[at] = option
        given, _, _ = self.make_parser(ctx).parse_args(_spread(args, repeats))
        paths = given.get("paths")
        named = len(paths) if isinstance(paths, list | tuple) else 0
        lacking = sum(name not in given for name in ("inputs", "output_prefix")) - named
        last = list(repeats)[-lacking:] if 0 < lacking <= len(repeats) else []
        if last and os.path.isdir(args[last[0]]):
            repeats = {at: option for at, option in repeats.items() if at not in last}
        return super().parse_args(ctx, _spread(args, repeats))
