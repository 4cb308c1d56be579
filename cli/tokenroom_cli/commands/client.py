"""The commands that use the cluster as any program would: `models` and `chat`."""

from typing import Annotated

import typer

from tokenroom_cli.commands.flags import AsJson, option
from tokenroom_cli.settings import Settings
from tokenroom_protocol.work.generation import REST_OF_CONTEXT

app = typer.Typer()


@app.command()
def models(as_json: AsJson = False) -> None:
    """List the loaded models, and those of the library."""
    from tokenroom_cli.actions.chat import list_models

    list_models(Settings.load(), as_json=as_json)


@app.command()
def chat(
    words: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]")] = None,
    name: Annotated[
        str | None, option("--model", "-m", text="The model. Needed if several are loaded.")
    ] = None,
    system: Annotated[str | None, option(text="A system prompt.")] = None,
    max_tokens: Annotated[int, option(text="Default: the rest of the context.")] = REST_OF_CONTEXT,
    temperature: Annotated[float | None, option(text="Sampling temperature. Default: 0.7.")] = None,
    stream: Annotated[bool, option(text="Print the answer as it comes. Default: yes.")] = True,
) -> None:
    """Ask a model. Without a prompt, read standard input or hold a conversation."""
    from tokenroom import ChatOptions
    from tokenroom_cli.actions.chat import run_chat

    options = ChatOptions(model=name, max_tokens=max_tokens, temperature=temperature)
    run_chat(Settings.load(), " ".join(words) if words else None, system, stream, options)
