"""Engines run tasks: on a pool of local processes, or on a Ray cluster."""

from shardmill_workers.engines.base import Engine
from shardmill_workers.errors import UsageError


def create_engine(
    name: str = "process",
    workers: int | None = None,
    ray_address: str | None = None,
    *,
    niceness: int = 0,
) -> Engine:
    """Return an engine that starts on entering `async with`. Ray ignores `niceness`."""
    if name == "process":
        from shardmill_workers.engines.process import ProcessEngine

        return ProcessEngine(workers, niceness=niceness)
    if name == "ray":
        from shardmill_workers.engines.ray_engine import RayEngine

        return RayEngine(workers, ray_address)
    raise UsageError(f"unknown engine {name!r}; use process or ray", "engine")
