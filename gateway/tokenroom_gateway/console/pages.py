"""Renders the console's pages from their templates, and serves their static files."""

import mimetypes
import re

import jinja2
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from tokenroom_gateway.console.model_rows import agent_rows, model_rows, trouble
from tokenroom_gateway.console.snippets import snippets
from tokenroom_gateway.health import Health
from tokenroom_gateway.reply import add_headers
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.overview import BoxLoad
from tokenroom_protocol.work.kinds import CHAT

# Windows' registry may name another type, with which browsers would not run the scripts.
mimetypes.add_type("text/javascript", ".js")
mimetypes.add_type("text/javascript", ".mjs")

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
    health: Health,
    agents: dict[str, ModelInfo],
    boxes: list[BoxLoad],
    origin: str,
    chosen: str,
    *,
    needs_key: bool,
    is_box: bool,
) -> HTMLResponse:
    """Return the home page. All of it but the chat works without JavaScript."""
    chat_models = {model.model: model for model in health.models if model.can(CHAT.name)}
    hosted = {
        m.model for m in (*health.models, *agents.values()) if any(card.hosted for card in m.cards)
    }
    # A first message should not leave the house, wait for a load, or unload another model.
    usual = min(
        chat_models.values(),
        key=lambda m: (m.model in hosted, not m.is_running, not m.can_answer),
        default=None,
    )
    chat_models |= agents
    rows = model_rows(health.models, boxes)
    away = {row.name for row in rows} - {model.model for model in health.models}
    if chosen not in (*chat_models, *away):
        chosen = usual.model if usual else "MODEL"
        if chosen in hosted:  # rather wait for a model of our own
            chosen = min(away, default=chosen)
    ready = [card for model in health.models for card in model.cards if card.state == "ready"]
    return render(
        "home.html",
        health=health,
        error_parts=_COMMAND.split(health.error or ""),  # every second part is a command
        ready_cards={(card.node, card.gpu) for card in ready},
        ready_boxes={card.node for card in ready},
        models=[row for row in rows if row.name not in agents] + agent_rows(agents.values()),
        on_demand=[row for row in rows if row.loads_on_demand],
        trouble=trouble(rows, boxes),
        chat_models=chat_models,
        hosted=hosted,
        chosen=chosen,
        snippets=snippets(origin, chosen, needs_key=needs_key),
        needs_key=needs_key,
        is_box=is_box,
    )


def render(template: str, **values: object) -> HTMLResponse:
    # A parser would turn a carriage return into a line feed, and so change a model's name.
    html = _TEMPLATES.get_template(template).render(values).replace("\r", "&#13;")
    return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": _POLICY})


async def static_files(scope: Scope, receive: Receive, send: Send) -> None:
    await _STATIC(scope, receive, add_headers(send, _HEADERS))
