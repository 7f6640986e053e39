"""Validates the body of a submission against the request dataclasses."""

import dataclasses
import json
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from shardmill.jobs.refusals import InvalidError, MalformedError
from shardmill.jobs.secrets import has_credential
from shardmill_workers import kinds
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import JobRequest, option

MOST_PRIORITY = 100
MOST_LABELS = 32
LABEL_NAME = "[A-Za-z0-9][A-Za-z0-9_./-]{0,62}"
_Labels = dict[
    Annotated[str, Field(pattern=f"^{LABEL_NAME}$")], Annotated[str, Field(max_length=255)]
]
_NO_SUCH_FIELD = "This kind has no such field"

KINDS: dict[str, type[JobRequest]] = {
    each.kind: each for each in (*get_args(kinds.AnyRequest), kinds.StandingRequest)
}


def _submission_type(kind: str, request_type: type[JobRequest]) -> type:
    """The request with a priority and labels, and with `kind` required."""
    priority = option("Higher runs first.", 0, ge=-MOST_PRIORITY, le=MOST_PRIORITY)
    about = {"description": "Names and values to find the job by.", "max_length": MOST_LABELS}
    labels: Any = dataclasses.field(default_factory=dict, metadata=about)
    return dataclasses.make_dataclass(
        request_type.__name__,
        [
            ("kind", Literal[kind], dataclasses.field()),
            ("priority", int, priority),
            ("labels", _Labels, labels),
        ],
        bases=(request_type,),
        namespace={"__doc__": request_type.__doc__, "__module__": __name__},
        frozen=True,
        kw_only=True,
    )


_ANY_SUBMISSION = reduce(operator.or_, (_submission_type(*item) for item in KINDS.items()))
_BY_KIND: Any = Annotated[_ANY_SUBMISSION, Field(discriminator="kind")]
SUBMISSION: TypeAdapter[Any] = TypeAdapter(_BY_KIND)


class Submission(NamedTuple):
    request: JobRequest
    priority: int
    labels: dict[str, str]


def parse_submission(body: bytes | str) -> Submission:
    try:
        submission = SUBMISSION.validate_json(body, strict=True)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False)) from None
    except UsageError as error:
        raise invalid(error) from None
    request_type = KINDS[submission.kind]
    fields = dataclasses.fields(request_type)
    request = request_type(**{field.name: getattr(submission, field.name) for field in fields})
    return Submission(request, submission.priority, submission.labels)


def refuse_credentials(fields: Mapping[str, Any]) -> None:
    """In any field, since a URL that has lost its scheme, or gained a space, passes for a path."""
    for field, value in fields.items():
        if has_credential(json.dumps(value)):
            detail = (
                f"{field} holds a signature, a token or a password, which the job's record would "
                "keep; leave it out: credentials come from the daemon's environment"
            )
            raise InvalidError(detail, [(field, detail)])


def load_request(stored: Mapping[str, Any]) -> JobRequest:
    return parse_submission(json.dumps(stored)).request


def invalid(error: UsageError) -> InvalidError:
    return InvalidError(str(error), [(error.field, str(error))])


def _refusal(faults: list[ErrorDetails]) -> InvalidError | MalformedError:
    first = faults[0]
    if first["type"] == "json_invalid":
        return MalformedError(f"the body cannot be read: {first['msg']}")
    if first["type"].startswith("union_tag"):
        detail = f"kind must be one of {', '.join(KINDS)}"
        return InvalidError(detail, [("kind", detail)])
    # A field that takes several types has a fault for each; the first says enough.
    by_field: dict[str | None, str] = {}
    for fault in faults[:100]:
        field = str(fault["loc"][1])[:100] if len(fault["loc"]) > 1 else None
        unknown = fault["type"] == "unexpected_keyword_argument"
        by_field.setdefault(field, _NO_SUCH_FIELD if unknown else fault["msg"])
    detail = "; ".join(f"{field or 'the body'}: {text}" for field, text in by_field.items())
    if _NO_SUCH_FIELD in by_field.values():
        known = (field.name for field in dataclasses.fields(KINDS[str(first["loc"][0])]))
        detail += f"; its fields are {', '.join(known)}, priority and labels"
    return InvalidError(detail, list(by_field.items()))
