"""Sets up a forwarder from the settings, and prints its line."""

import re
import secrets
from pathlib import Path

import structlog

from tokenroom_cli.home.certificate import Certificate
from tokenroom_cli.home.hosted_room import locked_home
from tokenroom_cli.output.terminal import tell
from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_common import storage
from tokenroom_common.hostnames import host_and_port, is_local
from tokenroom_relay.forwarding.forwarder import Forwarder
from tokenroom_relay.forwarding.via_line import SECRET_PATTERN, ViaLine

log = structlog.get_logger()

_FILE, _VERSION = "forwarder.toml", 1
_IF_LOST = "Delete it to get a new line, and give that to `tokenroom via` on the hub."


async def forward(settings: Settings) -> None:
    listener = ports.bind(settings.forward_host, settings.forward_port, "forwarder", "--port")
    host, port = listener.getsockname()[:2]
    hosts = settings.relay_names or ports.reachable_addresses(listener) or [ports.local_host(host)]
    with locked_home(settings.home):
        certificate = Certificate.load_or_create(settings.home, [], "forwarder")
        secret = _secret(settings.home)
    hosts = hosts[: ports.MOST_ADDRESSES]
    line = ViaLine(hosts=hosts, port=port, fingerprint=certificate.fingerprint, secret=secret)
    log.info("forwarder_listening", address=host_and_port(host, port))
    tell(f"On the hub, run `tokenroom via` and paste this line. It leads to {', '.join(hosts)}.")
    if not settings.relay_names and all(map(is_local, hosts)):
        tell("That is private. Give the server's public address or name as --relay-name.")
    print(line.text, flush=True)
    await Forwarder(listener, certificate.context, secret, settings.limits).run()


def _secret(home: Path) -> str:
    """Return the secret in the line. It is kept, so that the line outlasts a restart."""
    if not (path := home / _FILE).exists():
        storage.write_toml(path, _VERSION, {"secret": secrets.token_urlsafe(24)})
    secret = storage.read_toml(path, _VERSION, if_lost=_IF_LOST).get("secret")
    if not (isinstance(secret, str) and re.fullmatch(SECRET_PATTERN, secret)):
        raise storage.DamagedFileError(f"{path} is damaged. {_IF_LOST}")
    return secret
