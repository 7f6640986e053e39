"""Answers in JSON, and refusals in the form of RFC 9457."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from shardmill.api.list_query import ListQuery
from shardmill.jobs import refusals
from shardmill.jobs.job_view import plain

PROBLEM_JSON = "application/problem+json"

_STATUSES: dict[type[refusals.Refusal], int] = {
    refusals.MalformedError: 400,
    refusals.ForbiddenError: 403,
    refusals.NoSuchJobError: 404,
    refusals.ConflictError: 409,
    refusals.InvalidError: 422,
    refusals.BusyError: 429,
    refusals.StoreUnavailableError: 503,
}
_RETRY_SECONDS = 1


def answer(
    body: Any,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    media_type: str = "application/json",
) -> Response:
    headers = {"Cache-Control": "no-store", **(headers or {})}
    # All ASCII, so that no text in a job can drive the terminal of someone using curl.
    return Response(json.dumps(body, separators=(",", ":")) + "\n", status, headers, media_type)


def problem(
    status: int,
    detail: str,
    errors: Sequence[tuple[str | None, str]] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
        "errors": [{"field": field, "detail": text} for field, text in errors],
    }
    retry = {"Retry-After": str(_RETRY_SECONDS)} if status in (429, 503) else {}
    return answer(plain(body), status, {**retry, **(headers or {})}, PROBLEM_JSON)


def _about(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "extra_forbidden":
        return f"not a parameter; use {', '.join(ListQuery.model_fields)}"
    return str(fault["msg"])


async def _explain(_request: Request, error: Exception) -> Response:
    if isinstance(error, refusals.Refusal):
        return problem(_STATUSES[type(error)], str(error), error.errors)
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        faults = [(str(fault["loc"][1])[:100], _about(fault)) for fault in error.errors()[:100]]
        return problem(422, "; ".join(f"{name}: {text}" for name, text in faults), faults)
    return problem(500, "a bug in shardmill; the daemon's log has the traceback")


def explain_errors(app: FastAPI) -> None:
    for kind in (refusals.Refusal, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
