"""Finds the mistakes that would otherwise show only in the log of a service that keeps failing."""

import typer
from typer.main import get_group

from tokenroom_boxagent.attached.spec import parse_engines
from tokenroom_cli.output.terminal import command_name
from tokenroom_cli.service.variables import holds_credential
from tokenroom_cli.settings import Settings
from tokenroom_common.hostnames import is_loopback
from tokenroom_common.setting_sources import JOINED_FILE, Layer, SettingValue, variable_name
from tokenroom_gateway.keys import KeyStore
from tokenroom_protocol.errors import SetupError


def checked_settings(arguments: list[str], commands: typer.Typer) -> Settings:
    """Return the settings that `tokenroom ARGUMENTS` would run with, without running it."""
    name, *flags = arguments
    command = get_group(commands).commands[name]
    values = command.make_context(f"{command_name()} {name}", flags).params
    overrides: Layer = {}
    for parameter in command.params:
        key, flag = parameter.name or "", parameter.opts[0]
        if (value := values.get(key)) in (None, (), []):
            continue
        setting = key.replace("limits_", "limits.", 1)
        field = Settings.model_fields.get(setting.partition(".")[0])
        entries = value if isinstance(value, tuple | list) else [value]
        if (field and not field.repr) or any(holds_credential(str(entry)) for entry in entries):
            raise SetupError(
                f"{flag} may hold a secret, and anyone can read a service's flags. "
                f"Set {variable_name(setting)} instead, and install again."
            )
        if field:
            overrides[setting] = SettingValue(value, flag)
    settings = Settings.load(overrides)
    _check_role(name, settings, no_box=bool(values.get("no_box")))
    return settings


def _check_role(name: str, settings: Settings, *, no_box: bool) -> None:
    if name in ("bridge", "box", "gateway"):
        _ = settings.token  # raises if this machine is in no room
    if name == "up" and (joined := settings.home / JOINED_FILE).exists():
        raise SetupError(
            "This machine has joined a room, and this service would start another. Install `box` "
            f"or `gateway` instead, or leave the room by deleting {joined}."
        )
    if no_box and (settings.models or settings.engines):
        raise SetupError("This service has no box for the models or engines. Install `up` instead.")
    if name in ("up", "gateway"):
        _check_key(settings, settings.gateway_host)
    if name in ("up", "box") and not no_box:
        _check_key(settings, settings.box_host)
        parse_engines(settings.engines, settings.engine_api_key)


def _check_key(settings: Settings, host: str) -> None:
    has_keys = KeyStore(settings.home).in_use or settings.wrapper_api_key
    if not (is_loopback(host) or has_keys or settings.allow_keyless):
        raise SetupError(
            f"On {host}, anyone who reaches this service could use the cluster. "
            f"Make a key with `{command_name()} keys add NAME`, or pass --allow-keyless."
        )
