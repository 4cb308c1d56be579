"""Writes and reads invitations, for `tokenroom invite` and `tokenroom join`.

An invitation is one line with everything that a machine needs to enter the room.
"""

import getpass
import json
import re
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from tokenroom import Client, UnreachableError
from tokenroom_cli.home import hosted_room
from tokenroom_cli.output.terminal import at_terminal, command_name, read_input, tell
from tokenroom_cli.settings import PublicKey, Settings
from tokenroom_common import setting_sources, signing, storage
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import is_local, is_loopback
from tokenroom_common.settings import RelayUrl, RoomSettings, SingleLine
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError

_PREFIX = "tokenroom1:"
_MAX_BYTES = 64 * 1024


class _Invitation(BaseModel):
    urls: list[RelayUrl]
    token: SingleLine
    keys: list[PublicKey]
    operator: PublicKey | None = None
    """The operator's private key, which has the same form as a public one."""


def invite(settings: Settings, addresses: list[str], *, as_operator: bool) -> None:
    token, key = settings.token, hosted_room.operator_key(settings)
    if as_operator and key is None:
        raise SetupError("This machine has no operator's key. Invite from one that has.")
    hosted = hosted_room.read_room(settings.home)
    urls = [url.replace(f"?{urlsplit(url).query}", "") for url in settings.relay_urls]
    if hosted.get("rvs_url") == urls:
        urls = hosted.get("public_urls") or urls
    try:
        invitation = _Invitation(
            urls=[_with_address(address, urls[0]) for address in addresses] or urls,
            token=token,
            keys=settings.operator_keys or ([key.public] if key else []),
            operator=key.private if key and as_operator else None,
        )
    except ValidationError:
        raise SetupError("An --address is a host, HOST:PORT or wss://HOST:PORT.") from None
    print(_PREFIX + signing.encode(invitation.model_dump_json(exclude_none=True).encode()))
    tell(
        f"\nOn the other machine, run `tokenroom join` and paste that line. It holds the room's "
        f"token{' and the right to load and remove models' if as_operator else ''}."
    )
    tell(f"It leads to {', '.join(map(display_url, invitation.urls))}; --address changes that.")
    hosts = [urlsplit(url).hostname or "" for url in invitation.urls]
    if all(map(is_loopback, hosts)):
        tell("Only this machine can reach that. For others, start with --relay-host 0.0.0.0.")
    elif not addresses and all(map(is_local, hosts)):
        # Containers and many rented servers do not know their public address.
        tell("That is private. For a machine on another network, give the public --address.")


def _with_address(address: str, url: str) -> str:
    """Return the relay's URL with another host. It keeps its pin, and by default its port."""
    if "://" in address:
        return address
    parts = urlsplit(url)
    host = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
    has_port = re.search(r":\d+$", host) or parts.port is None
    return parts._replace(netloc=host if has_port else f"{host}:{parts.port}").geturl()


def join(settings: Settings) -> None:
    prompt = "Paste the invitation (it stays hidden): "
    pasted = getpass.getpass(prompt) if at_terminal() else read_input(_MAX_BYTES)
    invitation = _parse(pasted)
    own = OperatorKey.load(settings.home)
    if invitation.operator and own and own.private != invitation.operator:
        path = settings.home / signing.KEY_FILE
        raise SetupError(f"This machine has another operator's key. Move {path} away.")
    if hosted_room.read_room(settings.home).get("rvs_token") == invitation.token:
        raise SetupError("This machine hosts that room. Run `join` on the other machine.")
    try:
        Client(invitation.urls, invitation.token, ca_file=settings.rvs_ca_file).close()
    except UnreachableError as error:
        tell(f"{error.message} The room is saved all the same.")
    _save(settings.home, invitation)
    loaded = RoomSettings.load()
    if (loaded.relay_urls, loaded.rvs_token) != (invitation.urls, [invitation.token]):
        tell("An RVS_ setting in the environment, .env or config.toml overrides it. Remove that.")
    command = command_name()
    print(f"Joined. Serve models with `{command} box`, or programs with `{command} gateway`.")


def _parse(pasted: str) -> _Invitation:
    """Decode an invitation, even if a mail program has wrapped it, quoted it or added text."""
    if _PREFIX not in pasted:
        newer = re.search(r"tokenroom\d+:", pasted)
        fix = "Upgrade tokenroom." if newer else "Get one with `tokenroom invite` and paste it."
        raise SetupError(f"That is not an invitation that this release reads. {fix}")
    encoded = re.sub(r"[^A-Za-z0-9_-]", "", pasted.partition(_PREFIX)[2])
    try:
        text = signing.decode(encoded + "A" * (-len(encoded) % 4)).decode(errors="replace")
        invitation = _Invitation.model_validate(json.JSONDecoder().raw_decode(text)[0])
    except ValueError:
        invitation = None
    if invitation is None or not invitation.urls:
        raise SetupError("The invitation is cut short or damaged. Copy the whole line again.")
    return invitation


def _save(home: Path, invitation: _Invitation) -> None:
    room = {"rvs_url": invitation.urls, "rvs_token": [invitation.token]}
    room["operator_keys"] = invitation.keys
    if invitation.operator:
        OperatorKey(invitation.operator).save(home)
    storage.write_toml(home / setting_sources.JOINED_FILE, setting_sources.ROOM_VERSION, room)
