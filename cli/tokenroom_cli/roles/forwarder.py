"""Sets up a forwarder from the settings, and prints its line."""

import structlog

from tokenroom_cli.home import forwarder_identity
from tokenroom_cli.output.terminal import tell
from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_common.hostnames import host_and_port, is_local
from tokenroom_relay.forwarding.forwarder import Forwarder
from tokenroom_relay.forwarding.via_line import ViaLine

log = structlog.get_logger()


async def forward(settings: Settings) -> None:
    listener = ports.bind(settings.forward_host, settings.forward_port, "forwarder", "--port")
    host, port = listener.getsockname()[:2]
    hosts = settings.relay_names or ports.reachable_addresses(listener) or [ports.local_host(host)]
    tls, fingerprint, secret = forwarder_identity.load_or_create(settings.home)
    hosts = hosts[: ports.MOST_ADDRESSES]
    line = ViaLine(hosts=hosts, port=port, fingerprint=fingerprint, secret=secret)
    log.info("forwarder_listening", address=host_and_port(host, port))
    tell(f"On the hub, run `tokenroom via` and paste this line. It leads to {', '.join(hosts)}.")
    if not settings.relay_names and all(map(is_local, hosts)):
        tell("That is private. Give the server's public address or name as --relay-name.")
    print(line.text, flush=True)
    await Forwarder(listener, tls, secret, settings.limits).run()
