"""Checks every request's host, origin and caller before it is routed, and counts it."""

import ipaddress
import os
import re
import time
from collections.abc import Iterable
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardmill.api.accounts import account_of
from shardmill.api.problems import problem
from shardmill.api.tokens import Tokens
from shardmill.jobs.metrics import Metrics

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?))\.?(?::[0-9]+)?")
_READING = ("GET", "HEAD", "OPTIONS")
_PRIVATE_PATHS = ("/v1", "/metrics")
_PROBES = ("/healthz", "/readyz")


def host_name(header: str) -> str | None:
    match = _HOST.fullmatch(header.lower())
    return match and (match[1] or match[2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Policy:
    def __init__(self, tokens: Tokens, allowed_hosts: Iterable[str] | None) -> None:
        """Loopback names are always allowed. With `allowed_hosts` None, every name is."""
        self._tokens = tokens
        self._hosts = None if allowed_hosts is None else set(map(host_name, allowed_hosts))

    def refusal(self, scope: Scope) -> Response | None:
        method, path, headers = scope["method"], scope["path"], Headers(scope=scope)
        # An orchestrator probes by an address that nobody knows beforehand.
        is_probe = path in _PROBES and bool(self._tokens)
        if not is_probe and not self._allows_host(headers.get("host", "")):
            return problem(
                400, "this daemon does not answer to that Host; add the name with --allowed-host"
            )
        if method not in _READING and _is_from_another_origin(headers):
            return problem(403, "a web page on another origin may not change jobs")
        if not path.startswith(_PRIVATE_PATHS):
            return None
        if not self._tokens:
            return _refuse_other_accounts(scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        access = self._tokens.access_of(token.strip()) if scheme.lower() == "bearer" else None
        if access is None:
            detail = (
                "the token is not one of this daemon's"
                if token
                else "this daemon needs a token, sent as `Authorization: Bearer TOKEN`"
            )
            return problem(401, detail, headers={"WWW-Authenticate": 'Bearer realm="shardmill"'})
        if access == "read-only" and method not in _READING:
            return problem(403, "this token is read-only; changing jobs takes a read-write one")
        return None

    def _allows_host(self, header: str) -> bool:
        # A page can point its own DNS name at a loopback daemon, but cannot choose this header.
        if self._hosts is None:
            return True
        name = host_name(header)
        return name is not None and (is_loopback(name) or name in self._hosts)


def _refuse_other_accounts(scope: Scope) -> Response | None:
    client, server = scope["client"], scope["server"]
    account = account_of(client, server) if client and server else None
    if account == os.geteuid():
        return None
    cause = "it cannot tell whose this call is" if account is None else "this call is another's"
    return problem(
        403,
        f"without a token this daemon serves only its own account, and {cause}; "
        "start it with SHARDMILL_TOKEN or --token-file, or start your own on another --port",
    )


def _is_from_another_origin(headers: Headers) -> bool:
    if (site := headers.get("sec-fetch-site")) not in (None, "same-origin", "none"):
        return True
    origin = headers.get("origin")
    # The browser's own word still holds behind a proxy that rewrites Host.
    if origin is None or site == "same-origin":
        return False
    return origin.partition("://")[2].lower() != headers.get("host", "").lower()


class Guard:
    def __init__(self, app: ASGIApp, policy: Policy, metrics: Metrics) -> None:
        self._app = app
        self._policy = policy
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if all(name != b"x-content-type-options" for name, _ in message["headers"]):
                    nosniff = (b"x-content-type-options", b"nosniff")
                    message["headers"] = [*message["headers"], nosniff]
            await send(message)

        refusal = self._policy.refusal(scope)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        if method == "HEAD":  # some probes use it; uvicorn leaves the body out
            scope = {**scope, "method": "GET"}
        try:
            await (refusal or self._app)(scope, receive, send_and_note)
        finally:
            # Labels come from fixed sets, so that no caller can make them grow.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(method, route, status).inc()
            if b"wait=" not in scope["query_string"]:
                self._metrics.request_seconds.labels(route).observe(time.monotonic() - started)
