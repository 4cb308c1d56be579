"""A hub that has members and perhaps a forwarder, in this process and on loopback."""

import secrets

from tests.support.cluster import TOKEN
from tests.support.peers import Program
from tests.support.waiting import stop, until
from tokenroom import AsyncClient
from tokenroom._members import Members
from tokenroom._operator import connect_operator
from tokenroom_cli.home.certificate import Certificate
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.relay import RelayRole
from tokenroom_common.dial import Dialer
from tokenroom_protocol.frames import Role, new_id
from tokenroom_protocol.members import TOKEN_PREFIX, Rights
from tokenroom_relay.forwarding.forwarder import Forwarder
from tokenroom_relay.forwarding.via_line import ViaLine


def new_token():
    return TOKEN_PREFIX + secrets.token_urlsafe(24)


class Hub:
    """A relay as the command line makes it. The first one is the cluster's."""

    def __init__(self, cluster, **settings):
        self.cluster, self._settings = cluster, settings
        self.port = 0

    async def start(self):
        settings = self.cluster.settings(rvs_url=[], relay_port=self.port, **self._settings)
        self.role = RelayRole(settings, "")
        self.url, self.port = self.role.pinned_url, int(self.role.url.rpartition(":")[2])
        self.cluster.port = self.cluster.port or self.port
        self._task = self.cluster.run(self.role.run())
        return self

    async def stop(self):
        await stop(self._task)

    async def restart(self):
        await self.stop()
        await self.start()

    async def as_operator(self, action, **settings):
        """Runs `action(members)` over a new connection."""
        settings = self.cluster.settings(**{"rvs_url": [self.url]} | settings)
        async with connect_operator(settings) as operator:
            return await action(Members(operator))

    async def listing(self):
        return await self.as_operator(Members.listing)

    async def member(self, name):
        return next(member for member in (await self.listing()).members if member.name == name)

    async def invite(self, name, rights=Rights.SERVE, valid_s=600):
        return (await self.as_operator(lambda members: members.invite(name, rights, valid_s)))[0]

    async def revoke(self, name):
        return await self.as_operator(lambda members: members.revoke(name))

    async def end_shared_token(self):
        listing = await self.listing()
        return await self.as_operator(lambda members: members.end_shared_token(listing))

    async def redeem(self, secret, token=None):
        token = token or new_token()
        dialer = Dialer(self.cluster.settings(**self.away(token)), new_id("join"), Role.CLIENTS)
        await (await dialer.dial(self.url, secret))[0].finish()
        return token

    async def admit(self, name, rights=Rights.SERVE):
        """Returns the new member's token."""
        return await self.redeem(await self.invite(name, rights))

    def away(self, token=TOKEN):
        """The settings of a machine that is not the hub."""
        return {"rvs_token": [token], "home": self.cluster.home.with_name("away")}

    async def program(self, token, query="", kind=Program):
        program = await kind.connect(f"{self.url}/?token={token}{query}")
        self.cluster.exits.push_async_callback(program.close)
        return program

    async def client(self, token, urls=None):
        client = AsyncClient(urls or self.url, token, limits=self.cluster.limits)
        return await self.cluster.exits.enter_async_context(client)


class RunningForwarder:
    def __init__(self, cluster):
        self._cluster, self.port = cluster, 0
        home = cluster.home.with_name("server")
        self._certificate = Certificate.load_or_create(home, [], "forwarder")
        self.secret = secrets.token_urlsafe(24)

    def start(self):
        listener = ports.bind("127.0.0.1", self.port, "forwarder", "")
        self.port = listener.getsockname()[1]
        tls, limits = self._certificate.context, self._cluster.limits
        self.forwarder = Forwarder(listener, tls, self.secret, limits)
        self._task = self._cluster.run(self.forwarder.run())
        return self

    def line(self, **changes):
        fields = {"hosts": ["127.0.0.1"], "port": self.port, "secret": self.secret}
        return ViaLine(**fields | {"fingerprint": self._certificate.fingerprint} | changes)

    async def stop(self):
        await stop(self._task)

    async def attached(self):
        await until(lambda: self.forwarder._hub)

    @property
    def connections(self):
        return self.forwarder._member_count
