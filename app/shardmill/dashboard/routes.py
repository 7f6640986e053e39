"""Serves the dashboard's files from memory, under a strict content security policy."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response

_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser refuses innerHTML and its kin, so no text can become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # revalidated, so that an upgrade shows at once
}
_READING = ["GET", "HEAD"]

router = APIRouter(include_in_schema=False)


@cache
def _assets() -> dict[str, tuple[bytes, str]]:
    return {
        file.name: (file.read_bytes(), media_type)
        for file in (files(__package__) / "assets").iterdir()
        if (media_type := _TYPES.get(file.name.rpartition(".")[2]))
    }


@cache
def _page(root: str) -> bytes:
    """Links are relative to `root`, so that a proxy may serve the daemon below a prefix."""
    return (files(__package__) / "page.html").read_bytes().replace(b"{root}", root.encode())


def _answer(request: Request, content: bytes, media_type: str) -> Response:
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:20]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)


@router.api_route("/", methods=_READING)
@router.api_route("/new", methods=_READING)
@router.api_route("/docs", methods=_READING)
async def show_page(request: Request) -> Response:
    return _answer(request, _page("./"), "text/html")


@router.api_route("/jobs/{id}", methods=_READING)
async def show_job_page(request: Request) -> Response:
    return _answer(request, _page("../"), "text/html")


@router.api_route("/assets/{name}", methods=_READING)
async def show_asset(request: Request, name: str) -> Response:
    if name not in _assets():
        raise HTTPException(404, "the dashboard has no such file")
    return _answer(request, *_assets()[name])
