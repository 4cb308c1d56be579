"""Fills the pages' templates, and serves their static files."""

import functools
import hashlib
from html import escape
from importlib.resources import files
from string import Template

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_FOLDER = files("tokenroom_gateway.console")
_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


class Html(str):
    """Markup of our own. Every other string is escaped on its way into a template."""


def fill(template: str, **values: object) -> Html:
    # A parser would turn a carriage return into a line feed, and so change a model's name.
    safe = {
        name: value if isinstance(value, Html) else escape(str(value)).replace("\r", "&#13;")
        for name, value in values.items()
    }
    return Html(Template(template).substitute(safe))


def joined(parts: list[Html]) -> Html:
    return Html("".join(parts))


@functools.cache
def template(name: str) -> str:
    return _FOLDER.joinpath("templates", f"{name}.html").read_text("utf-8")


def page(name: str, title: str, main: Html, *, has_dashboard: bool) -> HTMLResponse:
    places = [("home", "/", "Home"), ("dashboard", "/dashboard", "Dashboard")]
    links = [
        fill(
            '<a href="$path" aria-current="$current">$label</a>',
            path=path,
            label=label,
            current="page" if place == name else "false",
        )
        for place, path, label in places
        if has_dashboard
    ]
    html = fill(template("frame"), name=name, title=title, links=joined(links), main=main)
    return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": _POLICY})


async def static_file(request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _static_files():
        raise HTTPException(404)
    data, tag = _static_files()[name]
    headers = _HEADERS | {"ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(data, headers=headers, media_type=_TYPES[name.rpartition(".")[2]])


@functools.cache
def _static_files() -> dict[str, tuple[bytes, str]]:
    found = {
        file.name: file.read_bytes()
        for file in _FOLDER.joinpath("static").iterdir()
        if file.name.rpartition(".")[2] in _TYPES
    }
    return {n: (data, f'"{hashlib.sha256(data).hexdigest()[:20]}"') for n, data in found.items()}
