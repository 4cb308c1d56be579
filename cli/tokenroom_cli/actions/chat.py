"""Lists the models and chats with them, for `tokenroom models` and `tokenroom chat`."""

import contextlib
import sys
from typing import Any

from tokenroom import ChatOptions, Client, ContextExceededError, TokenroomError
from tokenroom_cli.output import terminal
from tokenroom_cli.output.terminal import command_name, print_json, print_table, tell
from tokenroom_cli.settings import Settings
from tokenroom_protocol.cards import ModelInfo
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import printable

Turn = dict[str, Any]


def _client(settings: Settings) -> Client:
    return Client(
        settings.relay_urls, settings.token, ca_file=settings.rvs_ca_file, limits=settings.limits
    )


def list_models(settings: Settings, *, as_json: bool) -> None:
    with _client(settings) as client:
        models = client.models()
    if as_json:
        print_json({"models": [model.to_payload() for model in models]})
    elif models:
        rows = [
            [m.model, m.ctx or "unknown", m.available, _card_names(m) or m.state] for m in models
        ]
        print_table(["MODEL", "CONTEXT", "READY", "CARDS"], rows)
    else:
        print(f"No model is loaded. Add one with `{command_name()} box --model NAME=SOURCE`.")


def _card_names(model: ModelInfo) -> str:
    return ", ".join(
        f"{card.node}:{card.gpu}"
        + (" (hosted)" if card.hosted else "")
        + ("" if card.state == "ready" else f" ({card.state})")
        for card in model.cards
    )


def run_chat(
    settings: Settings, prompt: str | None, system: str | None, stream: bool, options: ChatOptions
) -> None:
    """Answer the prompt or standard input. At a terminal without a prompt, hold a conversation."""
    model = settings.model_aliases.exact(options.get("model"))
    if (agent := settings.agents.get(model or "")) and agent.model != model:
        raise BadRequestError(
            f"{model!r} is an agent, which runs in the gateway, and `chat` asks the room directly. "
            "Ask the agent in the console or over HTTP, or name a model with --model."
        )
    history: list[Turn] = [{"role": "system", "content": system}] if system else []
    if prompt is None and not terminal.at_terminal():
        prompt = terminal.read_input(settings.limits.frame_bytes)
    if prompt is not None and not prompt.strip():
        raise BadRequestError('The prompt is empty. Give one, as in: chat "Hello!"')
    with _client(settings) as client:
        if prompt is None:
            _converse(client, history, stream, options)
        else:
            _print_answer(client, [*history, {"role": "user", "content": prompt}], stream, options)


def _converse(client: Client, system: list[Turn], stream: bool, options: ChatOptions) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    tell("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    turns: list[Turn] = []
    while (line := _read_line()) is not None:
        question = {"role": "user", "content": line}
        while line.strip():
            try:
                answer = _print_answer(client, [*system, *turns, question], stream, options)
                turns += [question, answer]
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


def _print_answer(client: Client, messages: list[Turn], stream: bool, options: ChatOptions) -> Turn:
    if stream:
        with client.stream(messages, **options) as deltas:
            shown = False
            try:
                for delta in deltas:
                    shown = True
                    if sys.stderr.isatty():
                        print(_sanitize(delta.reasoning), end="", file=sys.stderr, flush=True)
                    print(_sanitize(delta.content), end="", flush=True)
            finally:
                if shown:
                    print(flush=True)
            result = deltas.result()
    else:
        result = client.chat(messages, **options)
        print(_sanitize(result.content), flush=True)
    if result.fallback_for:
        _note(f"{result.model} wrote this, because {result.fallback_for} could not.")
    if result.hosted:
        _note(f"This chat left the house: {result.model} is hosted by {result.hosted}.")
    if result.finish_reason == "length":
        _note("The answer stops here because it reached its token limit.")
    return result.to_message()


def _note(text: str) -> None:
    print(f"({printable(text)})", file=sys.stderr)


def _sanitize(text: str) -> str:
    """Remove control characters for a terminal. A pipe gets the model's text unchanged."""
    return printable(text, keep="\n\t") if sys.stdout.isatty() else text
