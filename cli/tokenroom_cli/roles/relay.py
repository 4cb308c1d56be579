"""Sets up a relay from the settings: its socket, certificate, tokens, members and addresses."""

import asyncio
import contextlib
from functools import partial

import structlog

from tokenroom_cli.home import hosted_room, via
from tokenroom_cli.home.certificate import Certificate, given_certificate
from tokenroom_cli.roles import ports
from tokenroom_cli.settings import Settings
from tokenroom_common import setting_sources, ways
from tokenroom_common.hostnames import host_and_port, is_loopback
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError
from tokenroom_relay.forwarding.tunnel import Tunnel
from tokenroom_relay.members.service import MemberService
from tokenroom_relay.rooms import Rooms
from tokenroom_relay.service import RelayService

log = structlog.get_logger()


class RelayRole:
    def __init__(self, settings: Settings, port_flag: str) -> None:
        self._settings, self._via = settings, via.load(settings)
        self._given = given_certificate(settings)
        self._listener = ports.bind(settings.relay_host, settings.relay_port, "relay", port_flag)
        is_plain = is_loopback(settings.relay_host) or settings.rvs_tls is False
        needs_own = self._via is not None or not is_plain
        self._certificate = self._given or (self._own_certificate() if needs_own else None)
        # The listener's. Connections through a forwarder always have TLS.
        self._near_certificate = self._given if is_plain else self._certificate
        self.url = ports.local_url("wss" if self._near_certificate else "ws", self._listener)
        # Local peers always pin the certificate, since a CA's is seldom valid for 127.0.0.1.
        self.pinned_url = self.url + _pin(self._near_certificate)
        self.far_urls = self._far_urls()
        public_urls = self._near_urls() + self.far_urls
        self.tokens = hosted_room.host_room(settings, self.pinned_url, public_urls)
        self.rooms = Rooms(None if settings.relay_open else self.tokens, settings.limits)
        members = MemberService(
            self.rooms, self.tokens, settings.home, self._operator_keys(), settings.relay_port
        )
        tls = self._near_certificate.context if self._near_certificate else None
        self._service = RelayService(self.rooms, self._listener, tls, settings.nats, members)
        self.tunnel: Tunnel | None = None
        if self._via and self._certificate:
            accept = partial(self._service.accept, self._certificate.context)
            self.tunnel = Tunnel(self._via, accept, settings.limits)
            if note := self._certificate.lacks(self._via.hosts):
                log.info("certificate_lacks_forwarder", reason=note)
        if not settings.rvs_token:
            log.info("room_token_made", kept_in=str(settings.home / setting_sources.ROOM_FILE))

    async def run(self) -> None:
        log.info("relay_listening", url=self.url)
        async with asyncio.TaskGroup() as group:
            if self.tunnel is not None:
                group.create_task(self.tunnel.run())
            await self._service.run()

    def _own_certificate(self) -> Certificate:
        settings, far_hosts = self._settings, self._via.hosts if self._via else []
        names = [*settings.relay_names, *ports.reachable_addresses(self._listener), *far_hosts]
        with hosted_room.locked_home(settings.home):
            made = Certificate.load_or_create(settings.home, names)
        log.info("relay_certificate", file=str(made.path), sha256=made.fingerprint)
        return made

    def _operator_keys(self) -> list[str]:
        own = None
        with contextlib.suppress(SetupError):  # with RVS_TOKEN, a relay runs without its home
            own = OperatorKey.load(self._settings.home)
        return [*self._settings.operator_keys, *([own.public] if own else [])]

    @property
    def _verifiable_names(self) -> list[str]:
        """The names of a certificate that peers can verify. It gets renewed, so is not pinned."""
        return self._given.host_names if self._given and not self._given.self_signed else []

    def _near_urls(self) -> list[str]:
        """Return the URLs for invitations, but for a forwarder's."""
        names = self._settings.relay_names or self._verifiable_names
        is_verified = self._verifiable_names and not self._settings.rvs_ca_file
        pin = "" if is_verified else _pin(self._near_certificate)
        scheme, port = self.url.partition(":")[0], self._listener.getsockname()[1]
        hosts = (names or ports.reachable_addresses(self._listener))[: ports.MOST_ADDRESSES]
        return [f"{scheme}://{host_and_port(host, port)}{pin}" for host in hosts]

    def _far_urls(self) -> list[str]:
        if self._via is None:
            return []
        verified = [] if self._settings.rvs_ca_file else self._verifiable_names
        return [
            f"wss://{host_and_port(host, self._via.port)}{ways.FAR_PATH}"
            + ("" if host in verified else _pin(self._certificate))
            for host in self._via.hosts
        ]


def _pin(certificate: Certificate | None) -> str:
    return f"#sha256={certificate.fingerprint}" if certificate else ""
