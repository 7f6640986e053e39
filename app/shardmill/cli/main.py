"""The `shardmill` command. Only the module of the command that runs is imported."""

import sys
from importlib import import_module

import typer

# Each is a module of this package whose `command` is a function or a group of commands.
_COMMANDS = ("convert", "inspect", "verify", "preprocess", "merge", "analyze", "serve", "jobs")


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Convert checkpoints and prepare data for large-model training.")(
        lambda: None
    )
    for name in [name for name in _COMMANDS if name in sys.argv[1:2]] or _COMMANDS:
        command = import_module(f"shardmill.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    app(prog_name="shardmill")
