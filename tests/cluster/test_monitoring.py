"""Metrics, request ids, channels and alerts, on a whole cluster."""

import asyncio
import json
import logging
import signal
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families
from structlog.testing import capture_logs

from tests.support.cluster import TOKEN
from tests.support.waiting import stop, until
from tokenroom._room_backend import RoomBackend
from tokenroom_cli.settings import Settings
from tokenroom_common.request_log import RequestLog
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.monitoring.channels import Channel
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

ODD = '<b>"x"\\ é\r\nSet-Cookie: a=b\x1b[2J'
CHAT = {"model": "m", "messages": [{"role": "user", "content": "a secret prompt"}]}


class Receiver:
    """What apprise's json:// posts to."""

    def __init__(self):
        self.messages, self.status, self.tries = [], 200, 0
        self.open = asyncio.Event()
        self.open.set()

    async def take(self, request):
        message, self.tries = await request.json(), self.tries + 1
        await self.open.wait()
        if self.status == 200:
            self.messages.append(message)
        return web.Response(status=self.status)


@pytest.fixture
async def receiver():
    receiver, app = Receiver(), web.Application()
    app.router.add_post("/hook", receiver.take)
    async with TestServer(app) as server:
        receiver.url = f"json://127.0.0.1:{server.port}/hook"
        yield receiver
        receiver.open.set()


async def call(http, path, body=None, key="any"):
    method = "GET" if body is None else "POST"
    async with http.request(method, path, json=body, headers={"x-api-key": key}) as reply:
        await reply.read()
        return reply


async def scrape(http, key="any"):
    reply = await call(http, "/metrics", key=key)
    assert reply.status == 200
    samples = (s for f in text_string_to_metric_families(await reply.text()) for s in f.samples)
    return {
        (s.name.removeprefix("tokenroom_"), *(s.labels[n] for n in sorted(s.labels))): s.value
        for s in samples
    }


async def odd_box(cluster):
    """Our settings refuse such a name, but another program's box may have one."""
    engine = await cluster.engine()
    plain = cluster.settings
    cluster.settings = lambda **changes: plain(**changes).model_copy(update={"node": ODD})
    box = await cluster.box("odd", engine)
    cluster.settings = plain
    await cluster.serving(1)
    return box


async def test_metrics_count_requests_and_keep_odd_names_as_text(cluster):
    await cluster.start(boxes=0)
    await odd_box(cluster)
    http = await cluster.gateway()
    reply = await call(http, "/v1/chat/completions", CHAT)
    assert "Set-Cookie" not in reply.headers and "%0D%0A" in reply.headers["X-Aria-Node"]
    usage = (await reply.json())["usage"]
    await call(http, "/v1/chat/completions", CHAT | {"model": ODD})
    await call(http, "/v1/chat/completions", {"model": "m"})
    found = await scrape(http)
    assert found["requests_total", "m", "ok"] == 1
    assert found["requests_total", "(other)", "model_unavailable"] == 1
    assert found["refusals_total", "400"] == 1
    assert found["tokens_total", "completion", "m"] == usage["completion_tokens"]
    assert found["time_to_first_token_seconds_bucket", "+Inf", "m"] == 1
    assert found["box_online", ODD] == found["cards", "ready"] == found["cluster_up",] == 1
    assert found["queued_requests", "m"] == found["failovers_total",] == 0

    await stop(cluster.relay_task)
    found = await scrape(http)
    assert found["cluster_up",] == 0 and found["requests_total", "m", "ok"] == 1


@pytest.mark.slow
async def test_listings_keep_odd_names_as_text_and_a_watch_outlives_the_relay(cluster, commands):
    await cluster.start(boxes=0)
    await odd_box(cluster)
    commands.environment = {"RVS_URL": cluster.url, "RVS_TOKEN": TOKEN}
    commands.environment["TOKENROOM_LIMIT_HEARTBEAT_S"] = 0.2
    watch, as_json = (commands.start("status", "--watch", *more) for more in ((), ["--json"]))
    models = await asyncio.to_thread(commands.run, "models", "--json")
    assert json.loads(models.stdout)["models"][0]["cards"][0]["node"] == ODD
    await watch.says(r"(?s)Set-Cookie.* ready .*Bridge: bridges-.*Queue: empty")
    report = json.loads((await as_json.says(r'.*Set-Cookie.*"policy".*\n'))[0])
    assert (report["boxes"][0]["node"], report["bridge"]["waiting"]) == (ODD, {})

    await stop(cluster.relay_task)
    await watch.says("Cannot reach the relay")
    await cluster.relay()
    await watch.says(r"(?s)Cannot reach the relay.* ready ")
    for process in (watch, as_json):
        process.popen.send_signal(signal.SIGINT)
        assert await process.ends() == 0
        assert "\x1b" not in process.output and "\nSet-Cookie" not in process.output


async def test_with_json_logs_every_line_is_an_object(commands):
    relay = commands.start("relay", "--port", 0, "--log-format", "json")
    port = (await relay.says(r"127.0.0.1:(\d+)"))[1]
    second = commands.start("relay", "--port", port, TOKENROOM_LOG_FORMAT="json")
    assert await second.ends() == 2
    lines = [json.loads(line) for line in (relay.output + second.output).splitlines()]
    assert all({"event", "level", "timestamp"} <= line.keys() for line in lines)
    assert lines[-1]["level"] == "error" and port in lines[-1]["text"]


async def test_metrics_show_the_cards_through_an_older_bridge(cluster, monkeypatch):
    async def no_overview(_):
        return None

    monkeypatch.setattr(RoomBackend, "overview", no_overview)
    await cluster.start()
    found = await scrape(await cluster.gateway())
    assert found["cards", "ready"] == 1 and ("failovers_total",) not in found


async def test_one_request_id_runs_through_every_role(cluster, caplog):
    caplog.set_level(logging.DEBUG, "tokenroom")
    await cluster.start()
    http = await cluster.gateway()
    with capture_logs() as lines:
        for stream in (False, True):
            reply = await call(http, "/v1/chat/completions", CHAT | {"stream": stream})
            own = [line for line in lines if line.get("request") == reply.headers["X-Request-Id"]]
            assert [(line["role"], line["log_level"]) for line in own] == [
                (role, "debug") for role in ("box", "bridge", "http")
            ]
        for body in (CHAT | {"model": "x"}, {"model": "m"}):
            reply = await call(http, "/v1/messages", body | {"max_tokens": 5})
            assert lines[-1]["request"] == reply.headers["X-Request-Id"]
            assert lines[-1]["event"] == "request_failed"
    assert "secret" not in str(lines)


def test_failures_do_not_flood_the_log(monkeypatch):
    requests = RequestLog("box", Limits(failure_logs_per_minute=2))
    with capture_logs() as lines:
        for number in range(100):
            requests.ended(str(number), "ok")
            requests.ended(str(number), "timeout")
        monkeypatch.setattr("tokenroom_common.request_log._MINUTE_S", 0)
        requests.ended("later", "timeout")
    assert [line.get("request") for line in lines] == ["0", "1", None, "later"]
    assert lines[-1]["skipped_before"] == 98


@pytest.mark.slow
async def test_a_killed_box_is_exactly_one_alert_and_one_recovery(cluster, receiver):
    cluster.limit(alert_after_s=0.4, box_grace_s=10)
    await cluster.start()
    http = await cluster.gateway(channels=[f"ops={receiver.url}"])
    await call(http, "/v1/chat/completions", CHAT)
    for _ in range(2):
        (box,) = cluster.boxes
        await box.kill()
        await until(lambda: len(receiver.messages) % 2 == 1)
        cluster.boxes = [await cluster.box("b0")]
        await until(lambda: len(receiver.messages) % 2 == 0)
    # The second round shows that nothing trailed after the first.
    assert [(message["type"], message["message"]) for message in receiver.messages] == [
        ("failure", "The box 'b0' is gone.\nThe model 'm' is unavailable."),
        ("success", "The box 'b0' is back.\nThe model 'm' is available again."),
    ] * 2


async def test_without_channels_the_list_is_empty_and_the_room_is_left_alone(cluster):
    await cluster.start()
    http = await cluster.gateway()
    assert await (await call(http, "/v1/channels")).json() == {"channels": []}
    assert (await call(http, "/v1/channels/status")).status == 503
    assert (await call(http, "/v1/channels/send", {"target": "a", "message": "b"})).status == 503
    assert not [task for task in asyncio.all_tasks() if "Monitor._watch" in repr(task)]


async def test_the_channel_routes(cluster, receiver):
    await cluster.start()
    store = KeyStore(cluster.home)
    guest, owner = store.add("guest", ["m"], None), store.add("owner", [], None)
    http = await cluster.gateway(channels=[f"ops={receiver.url}"])

    async def send(key=owner, **changes):
        return await call(
            http, "/v1/channels/send", {"target": "ops", "message": "hi"} | changes, key
        )

    async def state():
        return (await (await call(http, "/v1/channels/status", key=owner)).json())["channels"]

    assert await (await call(http, "/v1/channels", key=owner)).json() == {"channels": ["ops"]}
    assert await (await send()).json() == {"status": "sent", "target": "ops"}
    assert await state() == {"ops": "connected"}
    refusals = [
        send(guest),
        send("wrong"),
        send(target="x"),
        send(message=3),
        send(message="x" * 4001),
    ]
    assert [(await refusal).status for refusal in refusals] == [403, 401, 404, 400, 400]
    assert [message["message"] for message in receiver.messages] == ["hi"]
    assert [(await call(http, "/metrics", key=key)).status for key in (guest, "x")] == [403, 401]

    receiver.status = 500
    failed = await send()
    assert failed.status == 502 and "/hook" not in await failed.text()
    assert await state() == {"ops": "disconnected"}


async def test_a_receiver_that_hangs_holds_one_thread_and_no_request(cluster, receiver):
    await cluster.start()
    cluster.limit(channel_send_s=0.1)
    http = await cluster.gateway(channels=[f"ops={receiver.url}"])
    receiver.open.clear()
    for _ in range(3):
        sent = await call(http, "/v1/channels/send", {"target": "ops", "message": "hi"})
        assert sent.status == 502
    assert (await call(http, "/v1/chat/completions", CHAT)).status == 200
    await until(lambda: receiver.tries == 1)


async def test_an_alert_is_retried_a_few_times_and_in_order(cluster, receiver):
    channel = Channel("ops", receiver.url, Limits(alert_tries=2, alert_retry_s=0.3))
    receiver.status = 500
    for text in ("lost", "late", "next"):
        channel.post(text, "failure")
    cluster.run(channel.run())
    await until(lambda: receiver.tries == 3)
    receiver.status = 200
    await until(lambda: len(receiver.messages) == 2)
    assert [message["message"] for message in receiver.messages] == ["late", "next"]


def test_channel_settings_and_their_mistakes_never_show_a_url(monkeypatch):
    monkeypatch.setenv("TOKENROOM_CHANNELS", "mail=mailto://h?to=a@b,c@d, my phone = ntfy://h/t,")
    urls = {"mail": "mailto://h?to=a@b,c@d", "my phone": "ntfy://h/t"}
    assert Settings.load().channel_urls == urls
    for bad in ("ntfy://hush", "a=hush", "a=x://hush,a=x://hush", "a=x://h,x://hush"):
        monkeypatch.setenv("TOKENROOM_CHANNELS", bad)
        with pytest.raises(SetupError, match="TOKENROOM_CHANNELS") as refusal:
            Settings.load()
        assert "hush" not in refusal.value.message
    with pytest.raises(SetupError, match="channel 'ops'") as refusal:
        Channel("ops", "nonesuch://hush", Limits())
    assert "hush" not in refusal.value.message
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(SetupError, match=r"\[alerts\]"):
        Channel("ops", "json://127.0.0.1", Limits())
