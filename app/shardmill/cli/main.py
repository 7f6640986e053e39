"""The `shardmill` command. Only the module of the command that runs is imported."""

import os
import sys
from importlib import import_module
from typing import Annotated

from shardmill.cli.quick_imports import quick_imports
from shardmill_workers import __version__

with quick_imports():
    import typer

# Each is a module of this package whose `command` is a function or a group of commands. It may
# have a `command_class` that parses its arguments.
_COMMANDS = (
    "convert",
    "watch",
    "inspect",
    "verify",
    "preprocess",
    "merge",
    "analyze",
    "serve",
    "jobs",
)
_DROP_INS = ("ds_to_universal", "zero_to_fp32")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"shardmill {__version__}")
        raise typer.Exit


def _root(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Convert checkpoints and prepare data for large-model training."""


def main() -> None:
    # Nothing here multiplies matrices, and numpy's idle threads would spin on every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if (script := "".join(sys.argv[1:2]).replace("-", "_").removesuffix(".py")) in _DROP_INS:
        getattr(import_module("shardmill.cli.drop_ins"), script)(sys.argv[2:])
        return
    app = typer.Typer(
        callback=_root,
        epilog=f"{' and '.join(_DROP_INS)} take the flags of DeepSpeed's scripts of those names.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    with quick_imports():
        for name in [name for name in _COMMANDS if name in sys.argv[1:2]] or _COMMANDS:
            module = import_module(f"shardmill.cli.{name}")
            if isinstance(module.command, typer.Typer):
                app.add_typer(module.command, name=name)
            else:
                app.command(name, cls=getattr(module, "command_class", None))(module.command)
    app(prog_name="shardmill")
