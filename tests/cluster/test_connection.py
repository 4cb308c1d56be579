"""The opening and closing of connections, at both ends."""

import asyncio
import contextlib
import json
import socket
from urllib.parse import urlsplit

import pytest
import uvloop
from websockets.asyncio.server import serve
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from tests.support.cluster import TOKEN
from tests.support.waiting import stop, until
from tokenroom_cli.home.certificate import Certificate
from tokenroom_common.dial import Dialer
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol.errors import SetupError, UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.interfaces import LinkDown, LinkUp
from tokenroom_protocol.messages import BoxResponse, ClusterCancel, ListCards
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_relay.rooms import Rooms
from tokenroom_relay.service import RelayService

FIRST_FRAME = json.dumps({"type": "llm_models_request", "payload": {"requestId": "first"}}).encode()


async def raw_connection(cluster, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.port)
    cluster.exits.callback(writer.transport.abort)
    writer.write(data)
    return reader, writer


async def read_to_end(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


def upgrade_request(cluster, query=""):
    return ClientProtocol(parse_uri(f"{cluster.url}/?token={TOKEN}{query}")).connect().serialize()


async def tcp_server(cluster, handle, **options):
    async def serve_one(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            await handle(reader, writer)

    server = await asyncio.start_server(serve_one, "127.0.0.1", 0, **options)
    cluster.exits.callback(server.close)
    return server.sockets[0].getsockname()[1]


async def linked(cluster, url):
    """Returns a link that is up, the task that runs it, and the events that it gets."""
    link, events = WebSocketLink(cluster.settings(rvs_url=[url]), Role.BOXES), []
    task = cluster.run(link.run(events.append))
    await until(lambda: any(isinstance(event, LinkUp) for event in events))
    return link, task, events


def dial(cluster, url, **settings):
    return Dialer(cluster.settings(rvs_url=[url], **settings), "me", Role.CLIENTS).dial(url)


def start_tls_relay(cluster, certificate):
    listener = socket.create_server(("127.0.0.1", 0))
    relay = RelayService(Rooms([TOKEN], cluster.limits), listener, certificate.context)
    url = f"wss://127.0.0.1:{listener.getsockname()[1]}#sha256={certificate.fingerprint}"
    return url, asyncio.create_task(relay.run())


@pytest.fixture
def certificate(tmp_path):
    return Certificate.load_or_create(tmp_path, [])


@pytest.mark.parametrize(
    ("path", "status"),
    [("/health", 401), (f"/?token={TOKEN}", 426), (f"/?token={TOKEN}&role=king", 400)],
)
async def test_a_plain_http_request_gets_a_status_and_is_closed(cluster, path, status):
    await cluster.relay()
    reader, _ = await raw_connection(cluster, f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    assert (await reader.read()).startswith(b"HTTP/1.1 %d " % status)
    assert not cluster.rooms.by_key


async def test_a_handshake_that_never_ends_is_cut_off(cluster):
    cluster.limit(list_timeout_s=0.2)
    await cluster.relay()
    reader, _ = await raw_connection(cluster, b"GET / HTTP/1.1\r\n")
    assert await read_to_end(reader) == b""


@pytest.mark.parametrize(
    "data",
    [b"GET /" + b"x" * 20_000, b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 1000, b"no http\r\n\r\n"],
    ids=["long line", "many headers", "not HTTP"],
)
async def test_an_oversized_or_malformed_handshake_is_cut_off_at_once(cluster, data):
    cluster.limit(list_timeout_s=600)
    await cluster.relay()
    reader, _ = await raw_connection(cluster, data)
    assert not (await read_to_end(reader)).startswith(b"HTTP/1.1 101")


async def test_the_relay_gets_a_frame_that_came_with_the_request(cluster):
    await cluster.relay()
    listener = await cluster.program()
    frame = Frame(Opcode.TEXT, FIRST_FRAME).serialize(mask=True)
    await raw_connection(cluster, upgrade_request(cluster) + frame)
    await listener.expect("llm_models_request", "first")


async def test_a_link_gets_a_frame_that_came_with_the_response(cluster):
    async def respond(reader, writer):
        protocol = ServerProtocol()
        protocol.receive_data(await reader.readuntil(b"\r\n\r\n"))
        protocol.send_response(protocol.accept(*protocol.events_received()))
        protocol.send_text(FIRST_FRAME)
        writer.write(b"".join(protocol.data_to_send()))
        await reader.read(1)

    _, _, events = await linked(cluster, f"ws://127.0.0.1:{await tcp_server(cluster, respond)}")
    assert events[:2] == [LinkUp(extensions=False), ListCards(request_id="first")]


async def test_a_message_in_fragments_is_joined_and_a_ping_is_answered(cluster):
    await cluster.relay()
    sender, listener = await cluster.program(), await cluster.program()
    await sender.socket.send([FIRST_FRAME[:9], b"", FIRST_FRAME[9:]], text=True)
    await listener.expect("llm_models_request", "first")
    await (await sender.socket.ping())


async def test_a_dropped_peer_that_ignores_the_close_frame_is_cut_off(cluster):
    await cluster.relay()
    reader, _ = await raw_connection(cluster, upgrade_request(cluster, "&address=same"))
    await reader.readuntil(b"\r\n\r\n")
    await cluster.program("&address=same")
    assert (4000).to_bytes(2) + b"a newer connection" in await reader.read()


async def test_a_link_reports_the_relays_reason_for_closing(cluster):
    await cluster.relay()
    link, _, events = await linked(cluster, cluster.url)
    await cluster.program(f"&address={link.address}")
    (down, *_) = await until(lambda: [event for event in events if isinstance(event, LinkDown)])
    assert down.reason == f"Lost the relay at {cluster.url}: a newer connection has this address."


async def test_a_relay_that_stops_says_so_and_announces_no_departure(cluster):
    cluster.limit(list_timeout_s=600)
    await cluster.relay()
    half_open, _ = await raw_connection(cluster, b"GET / HTTP/1.1\r\n")
    box = await cluster.program("&address=box")
    bridge = await cluster.program("&address=b&role=bridges")
    await stop(cluster.relay_task)
    for program in (box, bridge):
        await program.socket.wait_closed()
        assert (program.socket.close_code, program.frames) == (1001, [])
    assert await read_to_end(half_open) == b""


async def test_a_cancelled_link_sends_what_it_has_queued(cluster):
    await cluster.relay()
    listener = await cluster.program()
    link, task, _ = await linked(cluster, cluster.url)
    link.send(BoxResponse(request_id="r", outcome=RawOutcome({"content": "x" * 500_000})))
    link.send(ClusterCancel(request_id="r"))
    await stop(task)
    await listener.expect("llm_cluster_cancel", "r")
    assert len(listener.got("llm_response")[0]["content"]) == 500_000


async def test_a_redirect_is_followed(cluster):
    def redirect(connection, request):
        response = connection.respond(307, "")
        response.headers["Location"] = cluster.url + request.path
        return response

    await cluster.relay()
    async with serve(None, "127.0.0.1", 0, process_request=redirect) as server:
        await linked(cluster, f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    assert cluster.rooms.by_key


async def test_a_remote_relay_is_reached_through_the_proxy(cluster, certificate, monkeypatch):
    url, relay = start_tls_relay(cluster, certificate)
    cluster.exits.push_async_callback(stop, relay)
    port, requests = urlsplit(url).port, []

    async def pipe(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        requests.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    monkeypatch.setattr("tokenroom_common.dial.is_local", lambda host: False)
    monkeypatch.setenv("wss_proxy", f"http://127.0.0.1:{await tcp_server(cluster, tunnel)}")
    monkeypatch.setenv("no_proxy", "")
    await linked(cluster, url)
    assert requests[0].startswith(b"CONNECT 127.0.0.1:%d " % port)
    with pytest.raises(SetupError, match="certificate that was pinned"):
        await dial(cluster, url.replace(certificate.fingerprint, "0" * 64))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
async def test_only_the_pinned_certificate_gets_the_token(cluster, certificate, run):
    received = []

    async def record(reader, writer):
        received.append(await reader.read(65536))
        writer.close()

    async def check():
        url, relay = start_tls_relay(cluster, certificate)
        connection, _ = await dial(cluster, url)
        await connection.finish()
        await stop(relay)
        with pytest.raises(SetupError, match="certificate that was pinned"):
            await dial(cluster, f"wss://127.0.0.1:{port}#sha256={'0' * 64}")
        assert not any(received)
        with pytest.raises(UnreachableError):
            await dial(cluster, f"wss://127.0.0.1:{port}#sha256={certificate.fingerprint}")
        assert TOKEN.encode() in b"".join(received)

    port = await tcp_server(cluster, record, ssl=certificate.context)
    await asyncio.to_thread(run, check())


async def test_a_certificate_for_another_name_is_explained(cluster, certificate):
    listener = socket.create_server(("127.0.0.2", 0))
    cluster.run(RelayService(Rooms([TOKEN], cluster.limits), listener, certificate.context).run())
    url = f"wss://127.0.0.2:{listener.getsockname()[1]}"
    with pytest.raises(SetupError, match="Put a name that it was made out to"):
        await dial(cluster, url, rvs_ca_file=certificate.path)


async def test_a_request_that_nests_too_deeply_is_refused_by_the_relay(cluster):
    cluster.limit(json_depth=10)
    await cluster.relay()
    program = await cluster.program()
    deep = {"requestId": "r", "x": json.loads("[" * 20 + "]" * 20)}
    await program.send("llm_request", deep, from_="me")
    refusal = await program.expect("llm_response", "r")
    assert (refusal["ok"], refusal["errorCode"]) == (False, "bad_request")
    assert program.frames[0]["to"] == "me"
