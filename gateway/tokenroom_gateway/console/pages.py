"""Renders the console's pages from their templates, and serves their static files."""

import mimetypes
import re

import jinja2
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from tokenroom_gateway.console.snippets import snippets
from tokenroom_gateway.health import Health
from tokenroom_gateway.reply import add_headers
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.work.kinds import CHAT, KINDS

# Windows' registry may name another type, with which browsers would not run the scripts.
mimetypes.add_type("text/javascript", ".js")

_PACKAGE = "tokenroom_gateway.console"
_STATIC = StaticFiles(packages=[(_PACKAGE, "static")])
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(_PACKAGE), autoescape=True, undefined=jinja2.StrictUndefined
)
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
_COMMAND = re.compile(r"(?<![^\s(])`([^`]+)`")  # a backtick inside a name is text


def home(
    health: Health, origin: str, chosen: str, *, needs_key: bool, is_box: bool
) -> HTMLResponse:
    """Return the home page. All of it but the chat works without JavaScript."""
    chat_models = [model.model for model in health.models if model.can(CHAT.name)]
    chosen = chosen if chosen in chat_models else next(iter(chat_models), "MODEL")
    ready = [card for model in health.models for card in model.cards if card.state == "ready"]
    return render(
        "home.html",
        health=health,
        error_parts=_COMMAND.split(health.error or ""),  # every second part is a command
        ready_cards=ready,
        ready_boxes={card.node for card in ready},
        abilities={model.model: _abilities(model) for model in health.models},
        chat_models=chat_models,
        chosen=chosen,
        snippets=snippets(origin, chosen, needs_key=needs_key),
        needs_key=needs_key,
        is_box=is_box,
    )


def _abilities(model: ModelInfo) -> list[str]:
    """Return what a model can do: its kinds of work, and then its capabilities."""
    kinds = [k.capability or k.name for k in KINDS if k.takes_slot and model.can(k.name)]
    infill = ["infill"] if model.can("infill") else []
    return list(dict.fromkeys([*kinds, *infill, *(model.capabilities or ())]))


def render(template: str, **values: object) -> HTMLResponse:
    # A parser would turn a carriage return into a line feed, and so change a model's name.
    html = _TEMPLATES.get_template(template).render(values).replace("\r", "&#13;")
    return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": _POLICY})


async def static_files(scope: Scope, receive: Receive, send: Send) -> None:
    await _STATIC(scope, receive, add_headers(send, _HEADERS))
