"""Serves the dashboard's files from memory, under a strict content security policy."""

import hashlib
from functools import cache, lru_cache
from importlib.resources import files
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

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


def _root(request: Request) -> str:
    """Links are relative, so that a proxy may serve the daemon below a prefix."""
    depth: int = request.scope["raw_path"].count(b"/") - 1
    return "../" * depth or "./"


@lru_cache(maxsize=4)
def _page(root: str) -> bytes:
    return (files(__package__) / "page.html").read_bytes().replace(b"{root}", root.encode())


def _answer(request: Request, content: bytes, media_type: str) -> Response:
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:20]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)


@router.api_route("/", methods=_READING)
@router.api_route("/new", methods=_READING)
@router.api_route("/docs", methods=_READING)
@router.api_route("/jobs/{id}", methods=_READING)
async def show_page(request: Request) -> Response:
    return _answer(request, _page(_root(request)), "text/html")


@router.api_route("/new/", methods=_READING)
@router.api_route("/docs/", methods=_READING)
@router.api_route("/jobs/{id}/", methods=_READING)
async def drop_the_slash(request: Request) -> Response:
    name, query = request.scope["path"].split("/")[-2], request.scope["query_string"]
    return RedirectResponse(f"../{quote(name)}{'?' * bool(query)}{query.decode('latin-1')}")


@router.api_route("/jobs", methods=_READING)
@router.api_route("/jobs/", methods=_READING)
async def lead_to_the_list(request: Request) -> Response:
    return RedirectResponse(_root(request))


def page_for_a_wrong_url(request: Request) -> Response | None:
    """For a person at a browser; a program gets the API's own refusal."""
    is_api = request.scope["path"].startswith("/v1")
    if is_api or "text/html" not in request.headers.get("accept", ""):
        return None
    return Response(_page(_root(request)), 404, _HEADERS, "text/html")


@router.api_route("/assets/{name}", methods=_READING)
async def show_asset(request: Request, name: str) -> Response:
    if name not in _assets():
        raise HTTPException(404, "the dashboard has no such file")
    return _answer(request, *_assets()[name])
