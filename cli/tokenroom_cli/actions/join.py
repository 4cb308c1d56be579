"""Sets this machine up for the room of an invitation, for `tokenroom join`."""

import asyncio
import hmac
import secrets
from pathlib import Path

from tokenroom import Client, UnreachableError
from tokenroom_cli.home import hosted_room
from tokenroom_cli.output.terminal import command_name, read_secret, tell
from tokenroom_cli.settings import Settings
from tokenroom_common import setting_sources, signing, storage
from tokenroom_common.dial import Dialer
from tokenroom_common.invitation_line import InvitationLine, urls_for_others
from tokenroom_common.settings import RoomSettings
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol import members
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.frames import Role
from tokenroom_relay.members.list_file import ListFile
from tokenroom_relay.members.member_list import room_id
from tokenroom_relay.rooms import room_key

_SEED_FILE, _SEED_VERSION = "join-seed.toml", 1


def join(settings: Settings) -> None:
    line = InvitationLine.parse(read_secret("Paste the invitation (it stays hidden): "))
    own = OperatorKey.load(settings.home)
    if line.operator and own and own.private != line.operator:
        path = settings.home / signing.KEY_FILE
        raise SetupError(f"This machine has another operator's key. Move {path} away.")
    if _hosts_the_room(settings, line):
        raise SetupError("This machine hosts that room. Run `join` on the other machine.")
    token = line.token or _redeem(settings, line)
    if line.token:
        try:
            Client(line.urls, token, ca_file=settings.rvs_ca_file).close()
        except UnreachableError as error:
            tell(f"{error.message} The room is saved all the same.")
    _save(settings.home, line, token)
    loaded = RoomSettings.load()
    if (loaded.relay_urls, loaded.rvs_token) != (line.urls, [token]):
        tell("An RVS_ setting in the environment, .env or config.toml overrides it. Remove that.")
    command = command_name()
    if line.ask_only:
        print(f"Joined. Ask with `{command} chat`, or serve programs with `{command} gateway`.")
    else:
        print(f"Joined. Serve models with `{command} box`, or programs with `{command} gateway`.")


def _hosts_the_room(settings: Settings, line: InvitationLine) -> bool:
    hosted = hosted_room.read_room(settings.home)
    if line.token:
        return hosted.get("rvs_token") == line.token
    lists = (ListFile(settings.home, room_id(room_key(token))) for token in settings.rvs_token)
    if any(members.digest(line.secret or "") in file.load().invitations for file in lists):
        return True
    # The token may be only in the relay's environment.
    key = OperatorKey.load(settings.home)
    is_operator = key is not None and key.public in line.keys
    is_at_home = hosted.get("rvs_url") == settings.relay_urls
    return is_operator and is_at_home and line.urls == urls_for_others(settings)


def _redeem(settings: Settings, line: InvitationLine) -> str:
    """Make this machine's token, and have the relay take it for the invitation."""
    token = _token_for(settings.home, line.secret or "")
    as_member = settings.model_copy(update={"rvs_url": line.urls, "rvs_token": [token]})

    async def dial() -> None:
        dialer = Dialer(as_member, members.new_address("join", token), Role.CLIENTS)
        await (await dialer.dial_in_turn(line.urls, invitation=line.secret)).connection.finish()

    try:
        asyncio.run(dial())
    except UnreachableError as error:
        raise UnreachableError(f"{error.message} Then run `join` with the same line.") from None
    return token


def _token_for(home: Path, secret: str) -> str:
    """Return the same token each time, so that a `join` that died halfway can be repeated."""
    with hosted_room.locked_home(home):
        try:
            seed = storage.read_toml(home / _SEED_FILE, _SEED_VERSION).get("seed")
        except storage.DamagedFileError:
            seed = None
        if not seed:
            seed = secrets.token_urlsafe(32)
            storage.write_toml(home / _SEED_FILE, _SEED_VERSION, {"seed": seed})
    derived = hmac.digest(str(seed).encode(), secret.encode(), "sha256")
    return members.TOKEN_PREFIX + signing.encode(derived)


def _save(home: Path, line: InvitationLine, token: str) -> None:
    room = {"rvs_url": line.urls, "rvs_token": [token], "operator_keys": line.keys}
    if line.operator:
        OperatorKey(line.operator).save(home)
    storage.write_toml(home / setting_sources.JOINED_FILE, setting_sources.ROOM_VERSION, room)
