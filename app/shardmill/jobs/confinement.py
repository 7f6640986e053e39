"""Which locations a daemon's jobs may name."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from shardmill.jobs.refusals import ForbiddenError
from shardmill.jobs.submission import invalid
from shardmill_workers.errors import StorageError, UsageError
from shardmill_workers.pipeline.request import JobRequest
from shardmill_workers.step_field import has_step, step_at
from shardmill_workers.storage import locations
from shardmill_workers.storage.scope import WITHHELD, is_allowed, require_allowed, storage_scope

_LONGEST_LOCATION = 4096  # PATH_MAX


class Confinement:
    """This gives an early answer. Storage checks the roots again whenever it opens a file."""

    def __init__(
        self,
        roots: Iterable[str],
        state_files: Iterable[str] = (),
        secret_files: Iterable[str] = (),
    ) -> None:
        self.roots = tuple(locations.resolve(locations.normalize(root, "--root")) for root in roots)
        secrets = tuple(map(os.path.realpath, secret_files))
        self.scope = (*self.roots, *(WITHHELD + secret for secret in secrets))
        """What storage holds a running job to."""
        self._own_files = (*map(os.path.realpath, state_files), *secrets)
        # A source that is, or matches, one of these would bring a secret into an output.
        self._around_secrets = {str(place) for s in secrets for place in (s, *Path(s).parents)}
        for root in self.roots:
            if not locations.is_url(root) and not os.path.isdir(root):
                raise UsageError(f"--root {root} is not a folder")

    def holds(self, path: str) -> bool:
        with storage_scope(self.roots):
            return is_allowed(path)

    def admit(self, asked: JobRequest) -> tuple[JobRequest, str | None]:
        """Return the normalized request and the output to reserve. It blocks on the disk."""
        try:
            for field, location in asked.named_locations():
                if len(location) > _LONGEST_LOCATION:
                    raise UsageError(f"{field} is over {_LONGEST_LOCATION:,} characters", field)
            request = asked.normalized()
        except UsageError as error:
            raise invalid(error) from None
        with storage_scope(self.roots):
            for field, location in request.named_locations():
                try:
                    require_allowed(location)
                except StorageError as error:
                    raise ForbiddenError(str(error), [(field, str(error))]) from None
                resolved = locations.resolve(location)
                if any(locations.is_within(resolved, own) for own in self._own_files) or (
                    field == "source"
                    and any(_matches(place, resolved) for place in self._around_secrets)
                ):
                    raise _own_file(location, field)
        output = request.output_location()
        if output is None:
            return request, None
        if any(locations.overlap(output, own) for own in self._own_files):
            raise _own_file(output, "destination")
        if has_step(output) and any(
            step_at(locations.resolve(output), own) is not None for own in self._own_files
        ):
            raise _own_file(output, "destination")
        reserved = None if request.is_dry_run else request.reserved_location()
        return request, reserved and locations.resolve(reserved)


def _matches(path: str, pattern: str) -> bool:
    names, wanted = path.split("/"), pattern.split("/")
    if "**" in wanted:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    return path == pattern or (len(names) == len(wanted) and all(map(fnmatchcase, names, wanted)))


def _own_file(location: str, field: str) -> ForbiddenError:
    detail = f"{location} is or holds the daemon's own state, tokens or key; choose another place"
    return ForbiddenError(detail, [(field, detail)])
