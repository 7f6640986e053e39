"""A daemon's settings. The `serve` command describes them and holds their defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardmill_workers.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    state_dir: str
    database_url: str | None = field(repr=False)
    root: Sequence[str]
    workers: int | None
    engine: str
    ray_address: str | None
    token: Sequence[str] = field(repr=False)
    read_token: Sequence[str] = field(repr=False)
    token_file: str | None
    allowed_host: Sequence[str]
    tls_cert: str | None
    tls_key: str | None
    webhook: Sequence[str] = field(repr=False)
    webhook_secret: Sequence[str] = field(repr=False)
    max_running: int
    max_queued: int
    max_polls: int
    max_body_size: str
    keep_days: float
    lease_seconds: float
    log_level: str
    log_format: str
    access_log: bool

    def __post_init__(self) -> None:
        for name in ("keep_days", "lease_seconds"):
            if not math.isfinite(getattr(self, name)):
                raise UsageError(f"--{name.replace('_', '-')} must be a finite number")
