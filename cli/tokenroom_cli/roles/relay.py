"""Sets up a relay from the settings: its socket, certificate, tokens and public addresses."""

import structlog

from tokenroom_cli.home import hosted_room
from tokenroom_cli.home.certificate import Certificate
from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_common import setting_sources
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_protocol.errors import SetupError
from tokenroom_relay.rooms import Rooms
from tokenroom_relay.service import RelayService

log = structlog.get_logger()

_MAX_INVITE_ADDRESSES = 4  # each unreachable one delays a joining peer


class RelayRole:
    def __init__(self, settings: Settings, port_flag: str) -> None:
        self._settings = settings
        given = _given_certificate(settings)
        self._listener = ports.bind(settings.relay_host, settings.relay_port, "relay", port_flag)
        self._certificate = given or self._own_certificate()
        self.url = ports.local_url("wss" if self._certificate else "ws", self._listener)
        # Local peers always pin the certificate, since a CA's is seldom valid for 127.0.0.1.
        self.pinned_url = self.url + self._pin()
        self.tokens = hosted_room.host_room(settings, self.pinned_url, self._public_urls(given))
        self.rooms = Rooms(None if settings.relay_open else self.tokens, settings.limits)
        tls = self._certificate.context if self._certificate else None
        self._service = RelayService(self.rooms, self._listener, tls, settings.nats)
        if not settings.rvs_token:
            log.info("room_token_made", kept_in=str(settings.home / setting_sources.ROOM_FILE))

    async def run(self) -> None:
        log.info("relay_listening", url=self.url)
        await self._service.run()

    def _own_certificate(self) -> Certificate | None:
        settings = self._settings
        if is_loopback(settings.relay_host) or settings.rvs_tls is False:
            return None
        with hosted_room.locked_home(settings.home):
            made = Certificate.load_or_create(
                settings.home, [*settings.relay_names, *self._addresses()]
            )
        log.info("relay_certificate", file=str(made.path), sha256=made.fingerprint)
        return made

    def _addresses(self) -> list[str]:
        host = self._listener.getsockname()[0]
        if host in ("0.0.0.0", "::"):
            return ports.own_addresses(self._listener.family)
        return [] if is_loopback(host) else [host]

    def _pin(self) -> str:
        return f"#sha256={self._certificate.fingerprint}" if self._certificate else ""

    def _public_urls(self, given: Certificate | None) -> list[str]:
        """Return the URLs for invitations.

        A certificate that peers can verify is not pinned, because it gets renewed.
        """
        verifiable = given and given.host_names and not given.self_signed
        names = self._settings.relay_names or (given.host_names if given and verifiable else [])
        pin = "" if verifiable and not self._settings.rvs_ca_file else self._pin()
        scheme, port = self.url.partition(":")[0], self._listener.getsockname()[1]
        hosts = (names or self._addresses())[:_MAX_INVITE_ADDRESSES]
        return [f"{scheme}://{host_and_port(host, port)}{pin}" for host in hosts]


def _given_certificate(settings: Settings) -> Certificate | None:
    if settings.tls_cert and settings.tls_key:
        return Certificate.load(settings.tls_cert, settings.tls_key)
    if settings.tls_cert or settings.tls_key:
        raise SetupError("--tls-cert and --tls-key go together. Give both or neither.")
    return None
