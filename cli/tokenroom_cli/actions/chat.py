"""The commands that ask a running cluster: `models` and `chat`."""

import contextlib
import sys
from typing import Any

from tokenroom import ChatOptions, Client, ContextExceededError, TokenroomError
from tokenroom_cli.output.terminal import (
    at_terminal,
    command_name,
    print_json,
    print_table,
    read_input,
    tell,
)
from tokenroom_cli.settings import Settings
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import printable


def _client(settings: Settings) -> Client:
    return Client(
        settings.relay_urls, settings.token, ca_file=settings.rvs_ca_file, limits=settings.limits
    )


def list_models(settings: Settings, *, as_json: bool) -> None:
    with _client(settings) as client:
        models = client.models()
    if as_json:
        print_json({"models": [model.to_payload() for model in models]})
        return
    if not models:
        print(f"No model is loaded. Add one with `{command_name()} box --model NAME=SOURCE`.")
        return
    rows = [["MODEL", "CONTEXT", "READY", "CARDS"]]
    for model in models:
        cards = ", ".join(
            f"{card.node}:{card.gpu}" + ("" if card.state == "ready" else f" ({card.state})")
            for card in model.cards
        )
        rows.append([model.model, str(model.ctx or "unknown"), str(model.available), cards])
    print_table(rows)


def chat(
    settings: Settings, prompt: str | None, system: str | None, stream: bool, options: ChatOptions
) -> None:
    """One answer to a prompt or to standard input; at a terminal without one, a conversation."""
    history: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    if prompt is None and not at_terminal():
        prompt = read_input(settings.limits.frame_bytes)
    if prompt is not None and not prompt.strip():
        raise BadRequestError('The prompt is empty. Give one, as in: chat "Hello!"')
    with _client(settings) as client:
        if prompt is None:
            _converse(client, history, stream, options)
        else:
            _answer(client, [*history, {"role": "user", "content": prompt}], stream, options)


def _converse(
    client: Client, opening: list[dict[str, Any]], stream: bool, options: ChatOptions
) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    tell("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    turns: list[dict[str, Any]] = []
    while (line := _read_line()) is not None:
        question = {"role": "user", "content": line}
        while line.strip():
            try:
                turns += [question, _answer(client, [*opening, *turns, question], stream, options)]
            except TokenroomError as error:
                if isinstance(error, ContextExceededError) and turns:
                    tell("(The context is full, so the older half of this chat is forgotten.)")
                    turns = turns[(len(turns) + 2) // 4 * 2 :]
                    continue
                tell(error.message)
            except KeyboardInterrupt:
                pass
            break


def _read_line() -> str | None:
    try:
        return input("> ")
    except EOFError:
        print()
        return None


def _answer(
    client: Client, messages: list[dict[str, Any]], stream: bool, options: ChatOptions
) -> dict[str, Any]:
    if stream:
        with client.stream(messages, **options) as deltas:
            shown = False
            try:
                for delta in deltas:
                    shown = True
                    if sys.stderr.isatty():
                        print(_safe(delta.reasoning), end="", file=sys.stderr, flush=True)
                    print(_safe(delta.content), end="", flush=True)
            finally:
                if shown:
                    print(flush=True)
            result = deltas.result()
    else:
        result = client.chat(messages, **options)
        print(_safe(result.content), flush=True)
    if result.finish_reason == "length":
        print("(The answer stops here because it reached its token limit.)", file=sys.stderr)
    return result.to_message()


def _safe(text: str) -> str:
    """A model must not drive the terminal; a pipe gets its text as it is."""
    return printable(text, keep="\n\t") if sys.stdout.isatty() else text
