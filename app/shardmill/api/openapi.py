"""Builds the OpenAPI document: `python -m shardmill.api.openapi > openapi/openapi.json`."""

import json
from typing import Any

from fastapi import FastAPI

from shardmill.api import examples
from shardmill.api.problems import PROBLEM_JSON
from shardmill.api.routes import router
from shardmill.jobs.models import Problem
from shardmill.jobs.submission import SUBMISSION
from shardmill_workers import __version__

_SCHEMAS = "#/components/schemas/{model}"
_REFUSALS = {
    "400": "The Host header is not allowed, or the body is not JSON.",
    "401": "The token is missing or wrong.",
    "403": "A read-only token, another account or origin, or a location outside the roots.",
    "404": "There is no such job.",
    "408": "The body did not arrive in time.",
    "409": "The job's state forbids this, another has its destination, or a prefix fits several.",
    "413": "The body is too large.",
    "415": "The body's type is not application/json.",
    "422": "A field or parameter is wrong; `errors` names each.",
    "429": "The queue is full, or too many polls are waiting.",
    "503": "The job database is unavailable, or the daemon is stopping.",
}
_RETRY_AFTER = {"description": "Seconds to wait.", "schema": {"type": "integer"}}
_ETAG = {"description": "For `If-None-Match`.", "schema": {"type": "string"}}


def openapi_document() -> dict[str, Any]:
    app = FastAPI(
        title="shardmill",
        summary="Queues checkpoint conversion, tokenizing and dataset analysis.",
        version=__version__,
        generate_unique_id_function=lambda route: route.name,
    )
    app.include_router(router)
    document = app.openapi()
    _add_schemas(document)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _complete(path, operation)
    return document


def _add_schemas(document: dict[str, Any]) -> None:
    components = document["components"]
    schemas = components["schemas"]
    submission = SUBMISSION.json_schema(ref_template=_SCHEMAS)
    problem = Problem.model_json_schema(ref_template=_SCHEMAS)
    schemas |= submission.pop("$defs") | problem.pop("$defs")
    schemas |= {"JobRequest": submission, "Problem": problem}
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)
    schemas["Job"]["examples"] = [examples.JOB]
    schemas["Problem"]["examples"] = [examples.PROBLEM]
    components["schemas"] = dict(sorted(schemas.items()))
    components["securitySchemes"] = {
        "token": {"type": "http", "scheme": "bearer", "description": "If the daemon has tokens."}
    }
    named = {kind: {"summary": kind, "value": body} for kind, body in examples.REQUESTS.items()}
    content = {"schema": {"$ref": _SCHEMAS.format(model="JobRequest")}, "examples": named}
    body = {"required": True, "content": {"application/json": content}}
    document["paths"]["/v1/jobs"]["post"]["requestBody"] = body


def _complete(path: str, operation: dict[str, Any]) -> None:
    responses = operation["responses"]
    statuses = {*responses, "400"}
    if path.startswith(("/v1", "/metrics")):
        operation["security"] = [{"token": []}]
        statuses |= {"401", "403"}
    if path.startswith("/v1"):
        statuses |= {"503"}
    for status in statuses & set(_REFUSALS):
        schema = {"$ref": _SCHEMAS.format(model="Problem")}
        responses[status] = {
            "description": _REFUSALS[status],
            "content": {PROBLEM_JSON: {"schema": schema}},
            **({"headers": {"Retry-After": _RETRY_AFTER}} if status in ("429", "503") else {}),
        }
    for response in responses.values():
        schema = response.get("content", {}).get("application/json", {}).get("schema", {})
        if schema.get("$ref") == _SCHEMAS.format(model="Job"):
            response["headers"] = {"ETag": _ETAG}
    # An absent parameter is None in Python, but there is no way to send a null one.
    for parameter in operation.get("parameters", ()):
        parameter["schema"] |= parameter["schema"].pop("anyOf", [{}])[0]
    operation["responses"] = dict(sorted(responses.items()))


if __name__ == "__main__":
    print(json.dumps(openapi_document(), indent=2))
