"""`tokenroom keys`: the commands that manage the API keys of this machine's gateway and box."""

from typing import Annotated

import typer

from tokenroom_cli.commands.flags import AsJson
from tokenroom_cli.output.terminal import command_name, print_json, print_table, tell
from tokenroom_cli.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Add, list and remove API keys.")


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="Who or what will use the key.")],
    model: Annotated[
        list[str] | None, typer.Option(help="Allow only this model. Repeat it for more.")
    ] = None,
    concurrency: Annotated[int | None, typer.Option(help="Limit its parallel requests.")] = None,
) -> None:
    """Create a key and print it. It cannot be shown again."""
    from tokenroom_cli.home.hosted_room import locked_home
    from tokenroom_gateway.keys import KeyStore

    settings = Settings.load()
    with locked_home(settings.home):
        store = KeyStore(settings.home)
        was_keyless = not store.in_use and not settings.wrapper_api_key
        print(store.add(name.strip(), [entry.strip() for entry in model or ()], concurrency))
    tell("Copy the key now. Only its hash is stored.")
    if was_keyless:
        tell("From now on, HTTP requests to this machine's gateway and box need a key.")


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """Show the keys' names and limits."""
    from tokenroom_gateway.keys import KeyStore

    keys = KeyStore(Settings.load().home).read()
    if as_json:
        print_json({"keys": [key.model_dump(mode="json", exclude={"sha256"}) for key in keys]})
    elif keys:
        rows = [
            [key.name, ", ".join(key.models) or "any", key.concurrency or "any", key.created]
            for key in keys
        ]
        print_table(["NAME", "MODELS", "AT ONCE", "CREATED"], rows)
    else:
        print(f"There are no keys. Make one with `{command_name()} keys add NAME`.")


@app.command()
def remove(name: str) -> None:
    """Revoke a key. Its running requests finish."""
    from tokenroom_cli.home.hosted_room import locked_home
    from tokenroom_gateway.keys import KeyStore

    settings = Settings.load()
    with locked_home(settings.home):
        store = KeyStore(settings.home)
        store.remove(name)
    print(f"The key {name!r} is revoked.")
    if not store.read() and not settings.wrapper_api_key:
        tell("No key is left, so every request is refused.")
        tell(f"To serve without keys, delete {store.path} and restart.")
