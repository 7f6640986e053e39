"""The types of the HTTP API's answers, which the SDK returns too.

Fields that a later daemon adds are kept, and have defaults, so that releases can be mixed.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class _Model(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)


class JobProgress(_Model):
    """How far the current phase has come."""

    phase: str
    done: int
    total: int
    unit: str = Field(description="What `done`, `total` and `rate` count, such as `bytes`.")
    rate: float = Field(description="Units a second, over the last few seconds.")
    eta_seconds: float | None = Field(description="Until the end of this phase.")
    counters: dict[str, int] = Field(description="Other counts, such as `documents`.")


class JobError(_Model):
    """Why a job failed, in the form of RFC 9457."""

    type: str
    title: str
    detail: str = Field(description="Names the file, rank or line, and the remedy.")
    field: str | None = Field(description="The request's field at fault, if it is one.")


class PhaseTime(_Model):
    name: str
    seconds: float


class RateSample(_Model):
    seconds: float = Field(description="Of the job's `seconds_running`.")
    phase: str
    unit: str
    rate: float


class WatchStep(_Model):
    """A checkpoint that a watch has met."""

    step: int
    state: str = Field(
        description="`waiting`, `converting`, `converted`, `removed` (by `keep`), `damaged`, "
        "`gone` (before it was converted), `failed` or `cancelled`."
    )
    source: str
    job: str | None = Field(description="The id of its latest conversion.")
    detail: str | None = Field(description="What it waits for, or what is wrong.")


class JobSummary(_Model):
    """A job as lists show it: without its result and history."""

    id: str
    kind: str
    state: State
    priority: int
    labels: dict[str, str] = Field(default_factory=dict)
    parent: str | None = Field(default=None, description="The id of the job that queued this one.")
    request: dict[str, Any] = Field(description="With its defaults, and with absolute paths.")
    progress: JobProgress
    warnings: list[str]
    error: JobError | None
    attempts: int = Field(description="How often a daemon has started or resumed the job.")
    cancel_requested: bool
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    seconds_running: float = Field(
        default=0, description="Over all attempts, without the time between them."
    )

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")


class Job(JobSummary):
    """A whole job."""

    bytes_read: int = Field(default=0, description="Over all attempts.")
    bytes_written: int = Field(default=0, description="Over all attempts.")
    phases: list[PhaseTime] = Field(description="The finished phases of the latest attempt.")
    throughput: list[RateSample] = Field(description="At most 120 samples of the rate.")
    steps: list[WatchStep] = Field(
        default_factory=list, description="Of a watch: its 200 highest steps, in rising order."
    )
    result: dict[str, Any] | None = Field(
        description="Set once the job has succeeded; a failed `verify` has its findings here."
    )


class JobPage(_Model):
    """Jobs, the newest first."""

    jobs: list[JobSummary]
    next_cursor: str | None = Field(description="The `cursor` of the next page, if there is one.")

    def __iter__(self) -> Iterator[JobSummary]:  # type: ignore[override]
        """The jobs, where pydantic would give the fields."""
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> JobSummary:
        return self.jobs[index]


class FieldError(_Model):
    field: str | None = Field(description="Null if the fault is not in one field.")
    detail: str


class Problem(_Model):
    """A refusal, in the form of RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    errors: list[FieldError] = Field(default_factory=list)


class Health(_Model):
    status: Literal["ok"]
    version: str
