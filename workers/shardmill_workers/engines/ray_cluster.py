"""Joins a Ray cluster or starts a local one. Runs in the driver process, which it may change."""

import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from shardmill_workers.errors import ShardmillError
from shardmill_workers.sizes import MIB

_REACH_SECONDS = 5.0
# Only plans and small results pass through it.
_OBJECT_STORE_BYTES = 256 * MIB

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would otherwise upload the working folder to the cluster.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def _init(folder: str, address: str, **options: Any) -> None:
    os.environ.update(_SETTINGS)
    import ray

    # Ray puts the driver's working folder on every worker's import path.
    os.chdir(folder)
    ray.init(address, log_to_driver=False, **options)


def start_local(cpus: int, folder: str) -> None:
    """Start a private cluster: on loopback, behind a token, with all its files in `folder`."""
    # Unless it finds this file, Ray calls cloud metadata addresses even with reporting off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=folder,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this keeps Ray on loopback
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    try:
        _init(
            folder,
            "local",
            num_cpus=cpus,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
        )
    except Exception as error:
        raise ShardmillError(f"cannot start a local Ray cluster: {error}") from error


def join(address: str, folder: str) -> None:
    if address != "auto":
        _require_reachable(address)
    try:
        _init(folder, address)
    except Exception as error:
        raise ShardmillError(cannot_join(address, str(error.__cause__ or error))) from error


def cannot_join(address: str, reason: str) -> str:
    return (
        f"cannot join the Ray cluster at {address}: {reason.strip().rstrip('.')}. Check that it "
        "is running, and that this machine is one of its nodes (`ray start --address HOST:PORT "
        "--num-cpus 0` makes it one)"
    )


def split_address(address: str) -> tuple[str, int] | None:
    """The host and port of `HOST:PORT`, or None for anything else."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    return None


def _require_reachable(address: str) -> None:
    """Ray itself would try for minutes."""
    deadline = time.monotonic() + _REACH_SECONDS
    while True:
        try:
            socket.create_connection(split_address(address) or ("", 0), _REACH_SECONDS).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise ShardmillError(cannot_join(address, error.strerror or str(error))) from error
        time.sleep(0.25)
