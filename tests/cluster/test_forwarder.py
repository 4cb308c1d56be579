"""The forwarder, the hub's tunnel to it, and a member's choice between near and far."""

import asyncio
import os
import socket
import ssl

import pytest
import uvloop

from tests.support.cluster import TOKEN
from tests.support.peers import Program
from tests.support.ports import free_port
from tests.support.private_room import Hub, RunningForwarder
from tests.support.waiting import until
from tokenroom import UnreachableError
from tokenroom_cli.home import forwarder_identity
from tokenroom_cli.home.certificate import Certificate
from tokenroom_common import ways
from tokenroom_protocol.errors import ForbiddenError, SetupError
from tokenroom_protocol.limits import Limits
from tokenroom_relay.forwarding import control, forwarder, pipe, tunnel


class PrivateRoom:
    """A hub behind a forwarder, with a bridge and a box."""

    async def start(self, cluster):
        self.cluster, self.server = cluster, RunningForwarder(cluster).start()
        self.hub = await Hub(cluster, via=self.server.line().text).start()
        (self.far,) = self.hub.role.far_urls
        await self.server.attached()
        await cluster.bridge()
        self.box, cluster.ask = await cluster.box("a"), await cluster.client()
        await cluster.serving(1)
        return self

    async def connect(self, first_bytes=b"", source="127.0.0.1"):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self.server.port, local_addr=(source, 0)
        )
        writer.write(first_bytes)
        self.cluster.exits.callback(writer.close)
        return reader


async def test_a_plain_wss_program_works_through_it_and_it_sees_no_text(cluster, monkeypatch):
    room, passed = await PrivateRoom().start(cluster), bytearray()
    send = pipe._Copier._send
    monkeypatch.setattr(pipe._Copier, "_send", lambda way: passed.extend(way._unsent) or send(way))
    token = await room.hub.admit("anna")
    tls = ssl.create_default_context(cafile=cluster.home / "relay-cert.pem")
    program = await Program.connect(f"wss://127.0.0.1:{room.server.port}/?token={token}", ssl=tls)
    cluster.exits.push_async_callback(program.close)
    prompt = "a-private-word" * 100_000
    assert (await program.chat(prompt))["content"] == prompt
    assert len(passed) > 2 * len(prompt)
    assert not any(text.encode() in passed for text in ("private-word", token, "llm_", "GET /"))


async def test_only_the_hub_with_the_line_attaches_and_only_one(cluster, caplog):
    room = await PrivateRoom().start(cluster)
    assert await tunnel.has_hub(room.server.line(), cluster.limits)
    with pytest.raises(ForbiddenError, match="refuses this line"):
        await tunnel.has_hub(room.server.line(secret="x" * 32), cluster.limits)
    with pytest.raises(SetupError, match="another certificate"):
        await tunnel.has_hub(room.server.line(fingerprint="0" * 64), cluster.limits)
    for n, line in enumerate([room.server.line(secret="x" * 32), room.server.line()]):
        other = await Hub(cluster, via=line.text, home=cluster.home.with_name(f"{n}")).start()
        await other.role.tunnel.tried.wait()
    assert "refuses this line" in caplog.text and "Another hub is attached" in caplog.text
    assert (await (await room.hub.client(TOKEN, room.far)).chat("hi")).content == "hi"


async def test_a_hub_replaces_its_own_dead_connection(cluster):
    cluster.limit(link_reply_s=0.2, link_silence_s=900)
    server = RunningForwarder(cluster).start()
    silent, _ = await tunnel._greet(server.line(), control.Word.ATTACH, cluster.limits)
    cluster.exits.callback(silent.close)
    hub = await Hub(cluster, via=server.line().text).start()
    await hub.role.tunnel.tried.wait()
    await hub.client(TOKEN, hub.role.far_urls)


async def test_a_forwarder_that_shows_another_certificate_gets_not_a_byte(cluster, tmp_path):
    received = []

    async def take(reader, writer):
        received.append(await reader.read())
        writer.close()

    tls = Certificate.load_or_create(tmp_path / "impostor", []).context
    async with await asyncio.start_server(take, "127.0.0.1", 0, ssl=tls) as impostor:
        line = RunningForwarder(cluster).start().line(port=impostor.sockets[0].getsockname()[1])
        hub = await Hub(cluster, via=line.text).start()
        (far,) = hub.role.far_urls
        with pytest.raises(SetupError, match="does not lead to the hub's certificate"):
            await hub.client(TOKEN, far)
        secret, hub.url = await hub.invite("anna"), far
        with pytest.raises(SetupError, match="sent nothing"):
            await hub.redeem(secret)
    assert not any(received)


async def test_each_broken_hop_is_named(cluster):
    room = await PrivateRoom().start(cluster)
    await room.hub.stop()
    await until(lambda: room.server.forwarder._hub is None)
    with pytest.raises(UnreachableError, match="answers, but passes nothing on to a hub"):
        await room.hub.client(TOKEN, room.far)
    await room.server.stop()
    with pytest.raises(UnreachableError, match=r"Cannot reach the forwarder.*refused"):
        await room.hub.client(TOKEN, room.far)


async def test_a_stream_outlasts_the_forwarder_and_the_home_does_not_need_it(cluster):
    room = await PrivateRoom().start(cluster)
    friend = await room.hub.client(await room.hub.admit("anna"), room.far)
    async with friend.stream("one PAUSE two") as stream:
        await anext(stream)
        await room.server.stop()
        at_home = await room.hub.client(TOKEN, [room.far, room.hub.url])
        assert (await at_home.chat("still here")).content == "still here"
        room.box.engine.go.set()
        room.server.start()
        assert (await stream.result()).content == "one two"


async def test_a_laptop_leaves_mid_answer_and_comes_back_to_the_near_way(cluster):
    cluster.limit(near_retry_s=0.05, link_reply_s=1)
    room, lan = await PrivateRoom().start(cluster), await cluster.line()
    laptop = await room.hub.client(await room.hub.admit("laptop"), [lan.url, room.far])
    async with laptop.stream("one PAUSE two") as stream:
        await anext(stream)
        assert room.server.connections == 0
        lan.open.clear()  # nothing tells either end
        lan.accepting = False
        room.box.engine.go.set()
        assert (await stream.result()).content == "one two"
    assert room.server.connections == 1
    room.box.engine.go.clear()
    async with laptop.stream("three PAUSE four") as stream:
        await anext(stream)
        lan.accepting = True
        lan.open.set()
        await until(lambda: room.server.connections == 0)
        room.box.engine.go.set()
        assert (await stream.result()).content == "three four"


async def test_a_member_at_home_soon_leaves_the_far_way_after_a_hiccup(cluster):
    cluster.limit(near_retry_s=900)
    room, lan = await PrivateRoom().start(cluster), await cluster.line()
    lan.accepting = False
    await room.hub.client(await room.hub.admit("laptop"), [lan.url, room.far])
    assert room.server.connections == 1
    lan.accepting = True
    await until(lambda: room.server.connections == 0)


async def test_a_near_address_that_leads_nowhere_delays_no_dial(cluster):
    room = await PrivateRoom().start(cluster)
    cluster.limit(list_timeout_s=900)  # so dialling it would outlast the test
    # Once its backlog is full, a listener lets connections hang.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as nowhere:
        address = nowhere.getsockname()
        with socket.create_connection(address):
            urls = [f"wss://127.0.0.1:{address[1]}", room.far]
            token = await room.hub.admit("anna")
            assert (await (await room.hub.client(token, urls)).chat("hi")).content == "hi"
            await room.hub.revoke("anna")
            with pytest.raises(ForbiddenError, match="revoked"):
                await room.hub.client(token, urls)


async def test_a_mistyped_near_name_leaves_the_far_way():
    near, far = "wss://hub..lan:8444", "wss://127.0.0.1:8444/far"
    assert await ways.sort_by_reach([near, far]) == ([far], [near])


async def test_junk_is_closed_and_nothing_makes_it_dial(cluster):
    cluster.limit(list_timeout_s=0.5)
    room, dialled = await PrivateRoom().start(cluster), []
    port = free_port()
    async with await asyncio.start_server(lambda *ends: dialled.append(ends), "127.0.0.1", port):
        for junk in [
            b"",
            b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % port,
            b"HEAD http://127.0.0.1:%d/ HTTP/1.1\r\n\r\n" % port,
            control.PICK_UP + bytes(control.TICKET_BYTES),
            control.PICK_UP,
            control.CONTROL,
            control.TLS_HANDSHAKE,
        ]:
            await closed(await room.connect(junk))
    await until(lambda: room.server.connections == 0)
    assert not dialled and await tunnel.has_hub(room.server.line(), cluster.limits)


async def closed(reader):
    try:
        await reader.read()
    except ConnectionError:
        return


async def test_silent_strangers_and_a_crowd_from_one_address_shut_nobody_out(cluster, monkeypatch):
    monkeypatch.setattr(forwarder, "_MOST_STRANGERS", 8)
    cluster.limit(forward_connections=4, list_timeout_s=900)
    room = await PrivateRoom().start(cluster)
    silent = [await room.connect() for _ in range(9)]
    await closed(silent[0])
    for n in range(4):
        await room.connect(control.TLS_HANDSHAKE, source="127.0.0.2")
        await until(lambda n=n: room.server.connections == n + 1)
    await closed(await room.connect(control.TLS_HANDSHAKE, source="127.0.0.2"))
    assert (await (await room.hub.client(TOKEN, room.far)).chat("hi")).content == "hi"
    assert room.server.connections == 4


async def test_an_idle_connection_is_closed(cluster):
    cluster.limit(forward_idle_s=0.2, list_timeout_s=900)
    room = await PrivateRoom().start(cluster)
    await closed(await room.connect(control.TLS_HANDSHAKE))


async def test_it_reads_no_more_than_the_other_end_takes(cluster):
    server, picked_up = RunningForwarder(cluster).start(), []

    async def never_read(connection, _):
        picked_up.append(cluster.exits.enter_context(connection))

    cluster.run(tunnel.Tunnel(server.line(), never_read, cluster.limits).run())
    await server.attached()
    _, writer = await asyncio.open_connection("127.0.0.1", server.port)
    cluster.exits.callback(writer.transport.abort)
    writer.write(control.TLS_HANDSHAKE + bytes(64 << 20))
    await until(lambda: picked_up)
    for _ in range(20):  # time enough for all of it to pass, if anything took it
        assert await tunnel.has_hub(server.line(), cluster.limits)
    assert writer.transport.get_write_buffer_size() > 48 << 20


async def test_the_relay_learns_the_members_own_address(cluster):
    room = await PrivateRoom().start(cluster)
    tls = ssl.create_default_context(cafile=cluster.home / "relay-cert.pem")
    url = f"wss://127.0.0.1:{room.server.port}/?token={TOKEN}"
    program = await Program.connect(url, ssl=tls, local_addr=("127.0.0.7", 0))
    cluster.exits.push_async_callback(program.close)
    assert [user.host for user in (await room.hub.listing()).shared_token_users] == ["127.0.0.7"]


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_pipe_delivers_every_byte_to_slow_readers_even_after_an_end_has_closed(new_loop):
    async def exchange(end, data):
        reader, writer = await asyncio.open_connection(sock=end, limit=1024)
        writer.write(data)
        writer.write_eof()
        received = await reader.read()
        writer.close()
        return received

    async def check():
        (member, one), (hub, other) = socket.socketpair(), socket.socketpair()
        up, down = os.urandom(3 << 20), os.urandom(1 << 20)
        with one, other:
            for end in (one, other):
                end.setblocking(False)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # less than one block
            copying = pipe.copy_both_ways(one, other, Limits(list_timeout_s=900))
            received = await asyncio.gather(exchange(member, up), exchange(hub, down), copying)
        assert received == [down, up, None]

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(check())


async def test_a_running_forwarder_has_no_large_package_that_it_does_not_need(commands, tmp_path):
    flags = ("--host", "127.0.0.1", "--port", 0)
    server = commands.start("forward", *flags, TOKENROOM_HOME=tmp_path / "new", PYTHONVERBOSE=1)
    await server.says("tokenroom-via1:")
    assert "import 'uvloop'" in server.output
    assert not [name for name in ("cryptography", "rich") if f"import '{name}'" in server.output]


def test_a_forwarders_identity_is_kept_and_each_fault_in_it_is_named(tmp_path):
    first = forwarder_identity.load_or_create(home := tmp_path / "server")
    assert forwarder_identity.load_or_create(home)[1:] == first[1:]
    assert first.fingerprint == Certificate.load_or_create(home, [], "forwarder").fingerprint
    for name in ("forwarder.toml", "forwarder-key.pem"):
        (home / name).write_text("junk")
        with pytest.raises(SetupError, match=f"{name}.* (damaged|not valid).*tokenroom via"):
            forwarder_identity.load_or_create(home)
    with pytest.raises(SetupError, match=r"^Cannot write to .*TOKENROOM_HOME"):
        forwarder_identity.load_or_create(home / "forwarder.toml" / "folder")
