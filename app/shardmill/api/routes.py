"""The routes. Models describe their answers; the answers themselves skip pydantic, for speed."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException, Path, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from shardmill.api.list_query import ListQuery
from shardmill.api.problems import answer, problem
from shardmill.jobs.job_view import Record, document, summary
from shardmill.jobs.models import Health, Job, JobPage
from shardmill.jobs.refusals import StoreUnavailableError
from shardmill.jobs.service import JobService, has_finished, version
from shardmill.jobs.submission import parse_submission
from shardmill_workers import __version__
from shardmill_workers.concurrency import cancel_and_wait

LONGEST_WAIT_SECONDS = 300
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_BODY_SECONDS = 30
_COUNT_SECONDS = 3

JobId = Annotated[str, Path(alias="id", description="The job's id, or a unique prefix of it.")]

router = APIRouter()


def _service(request: Request) -> JobService:
    service: JobService = request.app.state.service
    return service


async def _identified(request: Request, prefix: str) -> str:
    return await _service(request).identify(prefix)


def _refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The document's builder describes each."""
    return {status: {} for status in statuses}


def _etag(record: Record) -> str:
    return f'W/"{version(record)}"'


def _job(record: Record, status: int = 200, **headers: str) -> Response:
    return answer(document(record), status, {"ETag": _etag(record), **headers})


async def refuse_method(request: Request, _error: Exception) -> Response:
    """Starlette would name the methods of the path's first route only."""
    path = request.scope["path"]
    routes = [r for r in router.routes if isinstance(r, APIRoute) and r.path_regex.match(path)]
    allowed = ", ".join(sorted(method for r in routes for method in r.methods or ())) or "GET"
    return problem(405, f"this path takes {allowed}", headers={"Allow": allowed})


async def _json_body(request: Request) -> bytes:
    limit = request.app.state.most_body_bytes
    too_large = HTTPException(
        413, f"the body is over {limit:,} bytes; name a folder or a glob instead of many files"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    # A browser sends this type to another origin only with a consent that we never give.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send the job as JSON, with `Content-Type: application/json`")
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive whole") from None
    return bytes(body)


async def _while_connected(request: Request, work: Awaitable[Record]) -> Record:
    """A poll whose client has left must not keep its place among those that wait."""

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    result, left = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([result, left], return_when=asyncio.FIRST_COMPLETED)
        if result.done():
            return result.result()
        raise HTTPException(408, "the client has left")
    finally:
        await cancel_and_wait([result, left])


@router.post(
    "/v1/jobs",
    status_code=202,
    response_model=Job,
    responses=_refusals(408, 409, 413, 415, 422, 429),
    tags=["jobs"],
)
async def submit_job(
    request: Request,
    key: Annotated[
        str | None,
        Header(
            alias="Idempotency-Key",
            pattern="^[ -~]{0,255}$",
            description="Repeating a request with the same key gives the first one's job.",
        ),
    ] = None,
) -> Response:
    """Queue a job. Relative paths start from the daemon's working folder."""
    submission = parse_submission(await _json_body(request))
    record, is_new = await _service(request).submit(submission, key or None)
    replayed = {} if is_new else {"Idempotent-Replayed": "true"}
    return _job(record, 202, Location=f"/v1/jobs/{record['id']}", **replayed)


@router.get("/v1/jobs", response_model=JobPage, responses=_refusals(404, 409, 422), tags=["jobs"])
async def list_jobs(request: Request, query: Annotated[ListQuery, Query()]) -> Response:
    """List jobs, the newest first, without their results."""
    service = _service(request)
    wanted = query.filter(query.parent and await service.identify(query.parent))
    before = None if query.cursor is None else int(query.cursor)
    records, following = await service.page(wanted, before, query.limit)
    next_cursor = None if following is None else str(following)
    return answer({"jobs": list(map(summary, records)), "next_cursor": next_cursor})


@router.get(
    "/v1/jobs/{id}",
    response_model=Job,
    responses={304: {"description": "The job has not changed."}, **_refusals(404, 409, 422, 429)},
    tags=["jobs"],
)
async def get_job(
    request: Request,
    job_id: JobId,
    wait: Annotated[
        float,
        Query(
            ge=0,
            allow_inf_nan=False,
            description=f"Seconds to wait; more than {LONGEST_WAIT_SECONDS} counts as that many.",
        ),
    ] = 0,
    known: Annotated[
        str | None, Header(alias="If-None-Match", description="The last answer's `ETag`.")
    ] = None,
) -> Response:
    """Show a job. `wait` holds the answer until it ends or, with `If-None-Match`, changes.

    When the time is up, a job that is still queued or running comes back as it is, with
    status 200. So look at its `state`, and ask again.
    """
    tags = {tag.strip().removeprefix("W/").strip('"') for tag in known.split(",")} if known else ()

    def is_changed(record: Record) -> bool:
        return "*" not in tags and version(record) not in tags

    reading = _service(request).wait(
        await _identified(request, job_id),
        lambda record: has_finished(record) or (bool(tags) and is_changed(record)),
        min(wait, LONGEST_WAIT_SECONDS),
    )
    record = await (_while_connected(request, reading) if wait else reading)
    return _job(record) if is_changed(record) else Response(None, 304, {"ETag": _etag(record)})


@router.post(
    "/v1/jobs/{id}/cancel", response_model=Job, responses=_refusals(404, 409), tags=["jobs"]
)
async def cancel_job(request: Request, job_id: JobId) -> Response:
    """Stop a job and remove its partial output. The answer waits up to two seconds for that."""
    return _job(await _service(request).cancel(await _identified(request, job_id)))


@router.post(
    "/v1/jobs/{id}/retry",
    response_model=Job,
    responses=_refusals(404, 409, 422, 429),
    tags=["jobs"],
)
async def retry_job(request: Request, job_id: JobId) -> Response:
    """Queue a failed or cancelled job again, under the same id."""
    return _job(await _service(request).retry(await _identified(request, job_id)))


@router.delete("/v1/jobs/{id}", status_code=204, responses=_refusals(404, 409), tags=["jobs"])
async def delete_job(request: Request, job_id: JobId) -> Response:
    """Forget a finished job. Its output stays."""
    await _service(request).delete(await _identified(request, job_id))
    return Response(status_code=204)


@router.get("/healthz", response_model=Health, tags=["operations"])
async def check_health() -> Response:
    """Answers while the daemon lives."""
    return answer({"status": "ok", "version": __version__})


@router.get("/readyz", response_model=Health, responses=_refusals(503), tags=["operations"])
async def check_readiness(request: Request) -> Response:
    """Answers 200 while the daemon can take jobs: it can store one, and is not stopping."""
    service = _service(request)
    if service.is_stopping:
        return problem(503, "the daemon is stopping")
    if not await service.readiness.is_ready():
        # This route needs no token, so it does not say where the database is.
        return problem(503, "the job database is unavailable; the daemon's log says why")
    return await check_health()


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
    tags=["operations"],
)
async def read_metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    service = _service(request)
    counts = None
    if await service.readiness.is_ready():
        with suppress(StoreUnavailableError, TimeoutError):
            counts = await asyncio.wait_for(service.store.counts(), _COUNT_SECONDS)
            service.metrics.waiting_notices.set(await service.store.outbox.count())
    return Response(service.metrics.render(counts), media_type=_PROMETHEUS_TEXT)
