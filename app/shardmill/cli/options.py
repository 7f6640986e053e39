"""Options that several commands take. Each setting is also a SHARDMILL_* variable."""

from typing import Annotated, Any, Literal

import typer

from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import DRY_RUN

_ENGINE = "Engine"
DAEMON = "Through a daemon"


def setting(name: str, text: str, panel: str | None = None, **details: Any) -> Any:
    variable = f"SHARDMILL_{name.upper().replace('-', '_')}"
    details |= {"envvar": variable, "show_envvar": False, "rich_help_panel": panel}
    return typer.Option(f"--{name}", help=text, **details)


def check_engine(engine: str, ray_address: str | None) -> None:
    if ray_address and engine != "ray":
        raise UsageError("--ray-address goes with --engine ray")


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help=DRY_RUN)]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]

Workers = Annotated[
    int | None,
    setting(
        "workers",
        "Tasks that run at once.",
        _ENGINE,
        min=1,
        metavar="N",
        show_default="the usable CPUs",
    ),
]
EngineName = Annotated[Literal["process", "ray"], setting("engine", "Where tasks run.", _ENGINE)]
RayAddress = Annotated[
    str | None,
    setting(
        "ray-address",
        "With --engine ray: the cluster to join.",
        _ENGINE,
        metavar="HOST:PORT",
        show_default="RAY_ADDRESS, or a new local one",
    ),
]

Server = Annotated[str | None, setting("server", "The daemon's address.", DAEMON, metavar="URL")]
Token = Annotated[str | None, setting("token", "A token of the daemon.", DAEMON, metavar="TOKEN")]
CaFile = Annotated[
    str | None,
    setting("ca-file", "Certificates to trust, if not the usual ones.", DAEMON, metavar="PEM"),
]
