"""Places that can be read, but must not be written."""

from shardmill_workers.errors import UsageError


def read_only(location: str, field: str | None = None) -> UsageError:
    return UsageError(
        f"cannot write {location}: hf:// is read-only; write elsewhere, then use `hf upload`", field
    )


def require_writable(location: str, field: str | None = None) -> None:
    """Does no I/O."""
    if location.startswith("hf://"):
        raise read_only(location, field)
