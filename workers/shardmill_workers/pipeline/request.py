"""What a user asks for. The HTTP schema is derived from these dataclasses."""

import dataclasses
import os
from importlib import import_module
from typing import Any, ClassVar, Self

from shardmill_workers.pipeline.plan import Plan
from shardmill_workers.storage import locations


def option(description: str, default: Any = dataclasses.MISSING, **schema: Any) -> Any:
    """Declare a request's field. `schema` takes the arguments of pydantic's `Field`."""
    return dataclasses.field(default=default, metadata={"description": description, **schema})


DRY_RUN = "Plan, and say what would be written and removed, but change nothing."


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobRequest:
    """Each kind adds `kind: Literal[...]` and JSON-typed fields that mirror its flags.

    `__post_init__` raises `UsageError` for options that do not go together, without any I/O.
    A request's module is imported at every start, so it only names its planner.
    """

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    location_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a location, a list of them, or None."""

    hub_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a location, a name on the hub, or None."""

    planner: ClassVar[str]
    """The "module:function" that makes its plan."""

    planner_modules: ClassVar[tuple[str, ...]] = ()
    """What `preload` imports. They must start no thread, which would rule forking out."""

    def preload(self) -> None:
        """Call before a pool starts for this job alone: forked workers then share the imports."""
        has_url = any(locations.is_url(location) for _, location in self.named_locations())
        for module in (*self.planner_modules, *["shardmill_workers.storage.blob"] * has_url):
            import_module(module)

    def normalized(self) -> Self:
        """Make every location absolute, against this process's working folder."""
        changes: dict[str, Any] = {}
        for field in self.location_fields:
            value = getattr(self, field)
            if isinstance(value, str):
                changes[field] = locations.normalize(value, field)
            elif value is not None:
                changes[field] = tuple(locations.normalize(item, field) for item in value)
        for field in self.hub_fields:
            # As in transformers, a folder here comes before a model of that name on the hub.
            if (name := getattr(self, field)) and (
                not locations.is_hub_name(name) or os.path.exists(name)
            ):
                changes[field] = locations.normalize(name, field)
        request = dataclasses.replace(self, **changes)
        if output := request.output_location():
            locations.require_writable(output, "destination")
        return request

    def named_locations(self) -> list[tuple[str, str]]:
        """Each field and location that the daemon checks against its roots at submission."""
        local = (f for f in self.hub_fields if not locations.is_hub_name(getattr(self, f) or ""))
        values = ((field, getattr(self, field)) for field in (*self.location_fields, *local))
        return [
            (field, location)
            for field, value in values
            for location in ([value] if isinstance(value, str) else value or ())
        ]

    @property
    def is_dry_run(self) -> bool:
        """Each kind that writes has the field."""
        return bool(getattr(self, "dry_run", False))

    def output_location(self) -> str | None:
        """The folder or prefix that this job writes; no two running jobs may share one."""
        return None

    def reserved_location(self) -> str | None:
        """What a daemon keeps other jobs from: the output, if it is known before planning."""
        return self.output_location()

    async def plan(self) -> Plan:
        """Read metadata and validate. Runs in a worker, on a normalized request."""
        module, _, function = self.planner.partition(":")
        plan: Plan = await getattr(import_module(module), function)(self)
        return plan
