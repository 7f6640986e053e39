"""`shardmill serve`."""

import os
import re
from typing import Annotated, Literal

from shardmill.cli.options import EngineName, RayAddress, Workers, check_engine, setting
from shardmill.cli.terminal import reporting_errors

_ACCESS, _WEBHOOKS, _LIMITS, _LOGS = "Access", "Webhooks", "Limits", "Logs"


def _roots_from_environment() -> list[str]:
    """Typer would split at spaces, which paths may hold."""
    text = os.environ.get("SHARDMILL_ROOT", "")
    parts = [text] if os.path.isdir(text) else re.split(r"[,\n]|:(?!//)", text)
    return [part.strip() for part in parts if part.strip()]


def command(
    host: Annotated[str, setting("host", "Any but a loopback one needs a token.")] = "127.0.0.1",
    port: Annotated[int, setting("port", "0 takes a free one.", min=0, max=65_535)] = 8000,
    state_dir: Annotated[
        str, setting("state-dir", "The folder of the SQLite database.", metavar="DIR")
    ] = ".shardmill-state",
    database_url: Annotated[
        str | None,
        setting("database-url", "PostgreSQL instead, which daemons can share.", metavar="URL"),
    ] = None,
    workers: Workers = None,
    engine: EngineName = "process",
    ray_address: RayAddress = None,
    root: Annotated[
        list[str] | None,
        setting(
            "root",
            "Jobs may read and write only below these. Repeat it for several.",
            _ACCESS,
            metavar="PATH_OR_URL",
            show_default="the working folder",
        ),
    ] = None,
    token: Annotated[
        list[str] | None, setting("token", "A read-write bearer token.", _ACCESS, metavar="TOKEN")
    ] = None,
    read_token: Annotated[
        list[str] | None, setting("read-token", "A read-only one.", _ACCESS, metavar="TOKEN")
    ] = None,
    token_file: Annotated[
        str | None,
        setting("token-file", "Lines of `TOKEN` or `TOKEN read-only`.", _ACCESS, metavar="FILE"),
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        setting("allowed-host", "A name that clients know the daemon by.", _ACCESS, metavar="NAME"),
    ] = None,
    tls_cert: Annotated[
        str | None, setting("tls-cert", "Serve HTTPS with this chain.", _ACCESS, metavar="PEM")
    ] = None,
    tls_key: Annotated[
        str | None, setting("tls-key", "The certificate's key.", _ACCESS, metavar="PEM")
    ] = None,
    webhook: Annotated[
        list[str] | None,
        setting("webhook", "Post each finished job here.", _WEBHOOKS, metavar="URL"),
    ] = None,
    webhook_secret: Annotated[
        list[str] | None,
        setting("webhook-secret", "Signs the posts.", _WEBHOOKS, metavar="whsec_BASE64"),
    ] = None,
    max_running: Annotated[int, setting("max-running", "Jobs at once.", _LIMITS, min=1)] = 4,
    max_queued: Annotated[int, setting("max-queued", "Jobs that wait.", _LIMITS, min=1)] = 1000,
    max_polls: Annotated[int, setting("max-polls", "Open long polls.", _LIMITS, min=1)] = 1000,
    max_body_size: Annotated[
        str, setting("max-body-size", "Of a submission.", _LIMITS, metavar="SIZE")
    ] = "1MiB",
    keep_days: Annotated[
        float, setting("keep-days", "Until finished jobs expire; 0 is never.", _LIMITS, min=0)
    ] = 30,
    lease_seconds: Annotated[
        float,
        setting("lease-seconds", "Until a silent daemon's jobs are taken over.", _LIMITS, min=1),
    ] = 30,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        setting("log-level", "The least that is logged.", _LOGS, case_sensitive=False),
    ] = "info",
    log_format: Annotated[
        Literal["text", "json"], setting("log-format", "Of each line.", _LOGS)
    ] = "text",
    access_log: Annotated[bool, setting("access-log", "Log every request.", _LOGS)] = False,
) -> None:
    """Run the daemon: the HTTP API, the dashboard and the queue of jobs.

    Every option is also a variable: --state-dir is SHARDMILL_STATE_DIR.
    """
    flags = dict(locals())
    if root == os.environ.get("SHARDMILL_ROOT", "").split():
        flags["root"] = _roots_from_environment()
    for name in ("root", "token", "read_token", "allowed_host", "webhook", "webhook_secret"):
        flags[name] = flags[name] or []
    with reporting_errors():
        check_engine(engine, ray_address)
        from shardmill.api.daemon import serve
        from shardmill.api.settings import Settings

        serve(Settings(**flags))
