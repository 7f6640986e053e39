"""Puts the web application together."""

from functools import cache

from fastapi import FastAPI, Request, Response

from shardmill import dashboard
from shardmill.api.guard import Guard, Policy
from shardmill.api.openapi import openapi_document
from shardmill.api.problems import explain_errors, problem
from shardmill.api.routes import refuse_method, router
from shardmill.jobs.service import JobService


def create_app(service: JobService, policy: Policy, most_body_bytes: int) -> FastAPI:
    # FastAPI's own docs pages load scripts from the internet; the dashboard has an offline one.
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.state.most_body_bytes = most_body_bytes
    app.openapi = cache(openapi_document)  # type: ignore[method-assign]
    app.include_router(router)
    app.include_router(dashboard.router)
    app.add_middleware(Guard, policy=policy, metrics=service.metrics)
    explain_errors(app)
    app.add_exception_handler(405, refuse_method)
    app.add_exception_handler(404, _refuse_path)
    return app


async def _refuse_path(request: Request, error: Exception) -> Response:
    return dashboard.page_for_a_wrong_url(request) or problem(404, getattr(error, "detail", ""))
