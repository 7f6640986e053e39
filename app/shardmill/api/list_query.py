"""The parameters of a list of jobs."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from shardmill.jobs.finding import JobFilter
from shardmill.jobs.models import State
from shardmill.jobs.submission import KINDS, LABEL_NAME, MOST_LABELS, invalid
from shardmill_workers.errors import UsageError
from shardmill_workers.storage import locations

LARGEST_PAGE = 500

if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[tuple(KINDS)]
_COMMAS = BeforeValidator(lambda values: [word for each in values for word in each.split(",")])
_Label = Annotated[str, Field(pattern=f"^{LABEL_NAME}(=|$)")]


class ListQuery(BaseModel):
    # A misspelt or empty filter would give every job to a script that goes on to cancel them.
    model_config = ConfigDict(extra="forbid")

    state: Annotated[list[State], _COMMAS] = Field([], description="Any of these.")
    kind: Annotated[list[Kind], _COMMAS] = Field([], description="Any of these.")
    label: list[_Label] = Field(
        [], max_length=MOST_LABELS, description="All of these: `NAME=VALUE`, or `NAME` alone."
    )
    source: str | None = Field(None, description="The jobs' source, or a folder above it.")
    parent: str | None = Field(
        None, min_length=1, description="The id of the job that queued them."
    )
    limit: int = Field(50, ge=1, le=LARGEST_PAGE, description="Jobs on a page.")
    cursor: str | None = Field(None, pattern="^[0-9]{1,18}$", description="A page's `next_cursor`.")

    def filter(self, parent: str | None) -> JobFilter:
        """`parent` is the whole id."""
        try:
            source = None if self.source is None else locations.normalize(self.source, "source")
        except UsageError as error:
            raise invalid(error) from None
        states, kinds = frozenset(self.state), frozenset(self.kind)
        return JobFilter(states, kinds, frozenset(self.label), source, parent)
