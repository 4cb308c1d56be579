"""Fills the pages' HTML templates, and serves their static files."""

import functools
import mimetypes
from html import escape
from importlib.resources import files
from string import Template

from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from tokenroom_gateway.reply import add_headers

# Windows' registry may name another type, with which browsers would not run the scripts.
mimetypes.add_type("text/javascript", ".js")

_PACKAGE = "tokenroom_gateway.console"
_STATIC = StaticFiles(packages=[(_PACKAGE, "static")])
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_PAGES = {"home": "/", "dashboard": "/dashboard"}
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
    return files(_PACKAGE).joinpath("templates", f"{name}.html").read_text("utf-8")


def page(name: str, title: str, main: Html, *, has_dashboard: bool) -> HTMLResponse:
    """Return a whole page: `main` within the frame that all pages share."""
    link = '<a href="$path" aria-current="$current">$label</a>'
    links = [
        fill(link, path=path, label=other.title(), current="page" if other == name else "false")
        for other, path in (_PAGES.items() if has_dashboard else ())
    ]
    html = fill(template("frame"), name=name, title=title, links=joined(links), main=main)
    return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": _POLICY})


async def static_files(scope: Scope, receive: Receive, send: Send) -> None:
    await _STATIC(scope, receive, add_headers(send, _HEADERS))
