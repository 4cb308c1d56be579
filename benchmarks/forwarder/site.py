"""Starts the processes of one measurement, and acts as the room's operator."""

import contextlib
import re
import secrets
import sys

from benchmarks.forwarder.line import inside
from benchmarks.process_cluster import TOKEN, TOKENROOM, ChildProcess
from tokenroom import AsyncClient
from tokenroom._members import Members
from tokenroom._operator import connect_operator
from tokenroom_common import setting_sources
from tokenroom_common.dial import Dialer
from tokenroom_common.settings import RoomSettings
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol import members
from tokenroom_protocol.frames import Role
from tokenroom_relay.members.list_file import ListFile
from tokenroom_relay.members.member_list import MemberList, room_id
from tokenroom_relay.rooms import room_key

SERVER, HUB, MEMBER = "10.78.0.1", "10.78.0.2", "10.78.0.3"
# The namespaces are new, so every port is free.
ENGINE = "127.0.0.1:8080"
_FORWARDER_PORT = 443


def _new_token():
    return members.TOKEN_PREFIX + secrets.token_urlsafe(24)


class Site(contextlib.AsyncExitStack):
    def __init__(self, folder, server_namespace, hub_namespace):
        super().__init__()
        self.folder, self._namespaces = folder, (server_namespace, hub_namespace)

    async def start(self, name, command, ready, **environment):
        child = ChildProcess(self.folder, name, command, ready, **environment)
        self.callback(child.stop)
        child.start()
        await child.ready()
        return child

    async def start_engine(self, where=()):
        command = [*where, sys.executable, "-m", "benchmarks.lines.engine", ENGINE]
        await self.start("engine", command, "Running")

    async def start_room(self, *, over_lines, with_box):
        """Start a forwarder and a hub, each in its namespace or else both beside the member."""
        at_server, at_hub = map(inside, self._namespaces) if over_lines else ((), ())
        server, hub = (SERVER, HUB) if over_lines else (MEMBER, MEMBER)
        forward = [*at_server, *TOKENROOM, "forward", "--host", server, "--port", _FORWARDER_PORT]
        self.forwarder = await self.start("forwarder", forward, r"tokenroom-via1:\S+\n")
        via = re.search(r"tokenroom-via1:\S+", self.forwarder.output)[0]
        await self.start_engine(at_hub)
        box = ["--engine", f"http://{ENGINE}"] if with_box else ["--no-box"]
        up = [*at_hub, *TOKENROOM, "up", "--relay-host", hub, *box]
        await self.start("hub", up, "(?s)forwarder_attached.*tokenroom is ready", TOKENROOM_VIA=via)
        self.near, self.far = setting_sources.read_room(self.folder / "hub")["public_urls"]
        await self.operate(self.near)

    async def operate(self, url):
        """Connect with the operator's key, which the process called `hub` has made."""
        settings = RoomSettings(rvs_url=[url], rvs_token=[TOKEN], home=self.folder / "hub")
        self.members = Members(await self.enter_async_context(connect_operator(settings)))
        self._url = url

    async def admit(self, name):
        """Invite a member and join as it. Return its token."""
        secret, _ = await self.members.invite(name, members.Rights.SERVE, 600)
        token = _new_token()
        connection = await self.dial(self._url, token, secret)
        await connection.finish()
        return token

    def enrol(self, count):
        """Store members before the hub starts, since inviting so many takes minutes."""
        home, key = self.folder / "hub", OperatorKey.make()
        key.save(home)
        listed = MemberList(room_id(room_key(TOKEN)))
        tokens = [_new_token() for _ in range(count)]
        for number, token in enumerate(tokens):
            fields = {"name": f"member{number}", "rights": members.Rights.SERVE, "expiresAt": 1}
            invite = members.Invitation.from_payload(fields | {"id": secrets.token_hex(32)})
            change = members.SignedChange.unsigned(members.Change(room=listed.room, invite=invite))
            listed.add(change.model_copy(update={"signature": key.sign(change.signed_bytes)}))
            listed.redeem(invite.id, members.digest(token), now=0)
        ListFile(home, listed.room).save(listed.snapshot())
        return tokens

    async def dial(self, url, token, invitation=None):
        settings = RoomSettings(rvs_url=[url], rvs_token=[token], home=self.folder / "member")
        dialer = Dialer(settings, members.new_address("member", token), Role.CLIENTS)
        return (await dialer.dial(url, invitation))[0]

    async def client(self, urls, token):
        return await self.enter_async_context(AsyncClient(urls, token))
