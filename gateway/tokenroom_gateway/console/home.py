"""Renders the home page. All of it but the chat works without JavaScript."""

import re

from tokenroom_gateway.console.pages import Html, fill, joined, template
from tokenroom_gateway.console.snippets import Snippet, snippets
from tokenroom_gateway.health import Health
from tokenroom_protocol.cards import ModelInfo

_COMMAND = re.compile(r"(?<![^\s(])`([^`]+)`")  # a backtick inside a name is text


def render(health: Health, origin: str, chosen: str, *, needs_key: bool, is_box: bool) -> Html:
    chat_models = [model.model for model in health.models if model.capabilities != ["embedding"]]
    model = chosen if chosen in chat_models else next(iter(chat_models), "MODEL")
    setups = list(enumerate(snippets(origin, model, needs_key=needs_key)))
    options = [fill('<option value="$m" data-key="$m">$m</option>', m=name) for name in chat_models]
    no_models = Html(template("no-room" if health.error else "no-models"))
    return fill(
        template("home"),
        state=_state(health, is_box=is_box),
        models=joined([*map(_model, health.models)]) or no_models,
        options=joined(options),
        tabs=joined([_tab(number, snippet) for number, snippet in setups]),
        setups=joined([_setup(n, snippet, model, needs_key=needs_key) for n, snippet in setups]),
    )


def _state(health: Health, *, is_box: bool) -> Html:
    cards = [card for model in health.models for card in model.cards if card.state == "ready"]
    boxes = _counted(len({card.node for card in cards}), "box", "boxes")
    ready = f"{_counted(len(cards), 'card', 'cards')} ready"
    if health.error:
        status, title, detail = "bad", "The room is out of reach", health.error
    elif not cards:
        status, title, detail = "warn", "Connected, with nothing to serve", "No model is ready yet."
    elif is_box:
        status, title, detail = "good", "Connected to this box", f"{ready}, without the room."
    else:
        status, title, detail = "good", "Connected", f"{ready} on {boxes}."
    return fill(
        '<h1><span class="dot $status"></span>$title</h1><p>$detail</p>',
        status=status,
        title=title,
        detail=_with_code(detail),
    )


def _with_code(message: str) -> Html:
    """Return a message with the commands in its backticks marked as code."""
    parts = enumerate(_COMMAND.split(message))
    return joined([fill("<code>$t</code>" if n % 2 else "$t", t=text) for n, text in parts])


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"


def _model(model: ModelInfo) -> Html:
    all_ready = model.available == len(model.cards)
    tags = [fill('<span class="tag">$t</span>', t=name) for name in model.capabilities or ()]
    return fill(
        template("model"),
        name=model.model,
        tags=joined(tags),
        context=f"{model.ctx:,} tokens of context" if model.ctx else "Context unknown",
        status="good" if all_ready else "warn",
        cards=f"{model.available} of {len(model.cards)} ready",
    )


def _tab(number: int, snippet: Snippet) -> Html:
    return fill(
        '<label><input type="radio" name="dialect" value="$n" $checked>$dialect</label>',
        n=number,
        checked="" if number else "checked",
        dialect=snippet.dialect,
    )


def _setup(number: int, snippet: Snippet, model: str, *, needs_key: bool) -> Html:
    key = "<code>WRAPPER_API_KEY</code>, or a named key" if needs_key else "Any text"
    return fill(template("setup"), number=number, model=model, key=Html(key), **vars(snippet))
