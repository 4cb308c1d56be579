"""The console's routes without a browser: logins, who sees what, and what the room is asked."""

import asyncio
import html
import os
import re
import time
from dataclasses import replace

import pytest

from tests.support.console import login_link
from tests.support.home import Home
from tests.support.peers import user
from tests.support.waiting import stop, until
from tokenroom import OverloadedError, SetupError
from tokenroom._operator import Operator
from tokenroom._room_backend import RoomBackend
from tokenroom_common.signing import OperatorKey
from tokenroom_common.storage import write_toml
from tokenroom_gateway.console import dashboard, login_codes, tasks
from tokenroom_gateway.keys import KeyStore
from tokenroom_protocol import messages
from tokenroom_protocol.frames import Role

DRAIN = {"node": "b0", "action": "drain"}
DROP = {"model": "a", "action": "drop"}


@pytest.fixture
def key(cluster):
    (key := OperatorKey.make()).save(cluster.home)
    return key


async def try_code(http, code, **headers):
    return await http.post(
        "/console/login", headers={"Authorization": f"Operator {code}"} | headers
    )


async def log_in(http, key):
    """The headers of a page that is logged in."""
    reply = await try_code(http, login_codes.make(key, time.time()))
    cookie = reply.headers["Set-Cookie"].partition(";")[0]
    return {"Cookie": cookie, "Authorization": f"Operator {(await reply.json())['proof']}"}


async def is_operator(http, headers):
    return (await (await http.get("/console/viewer", headers=headers)).json())["isOperator"]


async def state_of(http):
    return await (await http.get("/console/state")).json()


async def test_a_code_works_once_and_only_while_it_is_fresh(cluster, key):
    await cluster.start(boxes=0)
    from_before = login_codes.make(key, time.time())
    http = await cluster.gateway(wrapper_api_key="secret")
    code = login_link("https://llm.test/x").removeprefix("https://llm.test/dashboard#login=")
    cookie = (await try_code(http, code, Origin=cluster.gateway_url)).headers["Set-Cookie"]
    assert ["HttpOnly" in cookie, "SameSite=strict" in cookie, "Secure" in cookie] == [1, 1, 0]
    for bad, words in [
        (code, "has been used"),
        (code + "==", "not a login code"),
        (from_before, "older than this gateway"),
        (login_codes.make(key, time.time() + 3600), "both clocks"),
        (login_codes.make(OperatorKey.make(), time.time()), "not a login code"),
        *((text, "API key is not enough") for text in ("secret", "", "é", "AAAA")),
    ]:
        reply = await try_code(http, bad)
        assert (reply.status, words in await reply.text()) == (403, True)

    behind_nginx = {"Host": "llm.test", "Origin": "https://llm.test"}
    reply = await try_code(http, login_codes.make(key, time.time()), **behind_nginx)
    assert "Secure" in reply.headers["Set-Cookie"]
    cluster.limit(login_code_s=1e-6)
    hasty = await cluster.gateway()
    assert "expired" in await (await try_code(hasty, login_codes.make(key, time.time()))).text()


async def test_a_session_ends_by_logout_crowding_age_and_the_keys_removal(cluster, key):
    await cluster.start(boxes=0)
    http = await cluster.gateway()
    oldest, *_, left, kept = [await log_in(http, key) for _ in range(33)]
    await http.post("/console/logout", headers=left)
    assert [await is_operator(http, page) for page in (oldest, left, kept)] == [False, False, True]

    cluster.limit(login_session_s=1e-6)
    hasty = await cluster.gateway()
    assert not await is_operator(hasty, await log_in(hasty, key))

    (cluster.home / "operator.toml").unlink()
    assert not await is_operator(http, kept)
    reply = await try_code(http, login_codes.make(key, time.time()))
    assert "does not hold" in await reply.text()
    with pytest.raises(SetupError, match="no operator's key"):
        login_link(cluster.gateway_url)
    with pytest.raises(SetupError, match="--url should be"):
        login_link("llm.test:8099")


async def test_who_may_look_chat_and_give_orders(cluster, key):
    cluster.limit(box_silence_s=20)
    await cluster.start()
    store = KeyStore(cluster.home)
    limited, unlimited = store.add("guest", ["m"], None), store.add("friend", [], 1)
    http = await cluster.gateway(wrapper_api_key="secret")
    operator = await log_in(http, key)

    async def takes_orders():
        state = await (await http.get("/console/state", headers=operator)).json()
        return any(box["takesOrders"] for box in state["boxes"])

    await until(takes_orders)

    async def statuses(headers):
        """The models page and its tasks must have the guards of the dashboard and its orders."""
        look, chat, order = await dashboard_statuses(headers)
        assert (await http.get("/console/models", headers=headers)).status == look
        task = await http.post("/console/tasks", json=DROP, headers=headers)
        path = f"/console/tasks/{(await task.json()).get('id')}"
        followed = await http.get(path, headers=headers)
        assert (task.status, followed.status) == (order, 200 if order == 202 else 403)
        return [look, chat, order]

    async def dashboard_statuses(headers):
        return [
            (await http.get("/console/state", headers=headers)).status,
            (
                await http.post("/console/chat", json={"messages": user("x")}, headers=headers)
            ).status,
            (await http.post("/console/orders", json=DRAIN, headers=headers)).status,
        ]

    assert await statuses({}) == [401, 401, 403]
    assert await statuses({"x-api-key": limited}) == [403, 200, 403]
    assert await statuses({"x-api-key": unlimited}) == [200, 200, 403]
    assert await statuses({"x-api-key": "secret"}) == [200, 200, 403]
    assert await statuses({"Authorization": operator["Authorization"]}) == [401, 401, 403]
    assert await statuses(operator | {"Origin": "http://127.0.0.1:1"}) == [403, 403, 403]
    assert await statuses(operator | {"Sec-Fetch-Site": "same-site"}) == [403, 403, 403]
    assert await statuses(operator) == [200, 200, 202]
    for order, status, words in [
        ({"node": "b0", "action": ["drain"]}, 400, "load, unload"),
        ({"node": "b0", "action": "load", "ctx": -1}, 400, "ctx"),
        (DRAIN | {"node": "nobody"}, 503, "'nobody'"),
    ]:
        reply = await http.post("/console/orders", json=order, headers=operator)
        assert (reply.status, words in await reply.text()) == (status, True)


async def test_the_room_is_asked_only_for_viewers_and_once_for_all(cluster, monkeypatch):
    asked = []

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self: asked.append(name) or original(self))

    count(Operator, "boxes")
    count(RoomBackend, "listing")
    cluster.limit(heartbeat_s=0.3)
    await cluster.start()
    http = await cluster.gateway()
    await http.post("/v1/chat/completions", json={"messages": user("word " * 30)})
    samples = cluster.boxes[0].box.cards[0].traffic.tokens_per_s
    await until(lambda: sum(samples) >= 99)
    assert asked == []

    states = await asyncio.gather(*(state_of(http) for _ in range(20)))
    assert sorted(asked) == ["boxes", "listing"]
    history = states[-1]["boxes"][0]["cards"][0]["tokensPerS"]
    assert sum(history) * 0.3 == pytest.approx(30, abs=1.5)  # it began before anyone looked


@pytest.mark.parametrize("plain", [False, True], ids=["our relay", "a plain one"])
async def test_boxes_are_shown_without_a_bridge_and_after_it_has_forgotten_them(cluster, plain):
    cluster.limit(list_timeout_s=0.3, box_grace_s=0.1)
    await cluster.start(boxes=2, plain=plain)
    http = await cluster.gateway()

    async def shows(*wanted):
        state = await state_of(http)
        return tuple(box["state"] for box in state["boxes"]) == wanted and state

    await until(lambda: shows("online", "online"))
    await cluster.boxes[0].kill()
    await stop(cluster.bridge_task)
    state = await until(lambda: shows("offline", "online"))
    assert (state["overview"], "No bridge" in state["fault"]) == (None, True)
    assert state["boxes"][0]["cards"][0]["model"] == "m"


@pytest.mark.parametrize("looked", [False, True], ids=["never seen", "seen long before"])
async def test_a_box_that_died_with_no_page_open_is_shown_with_its_time(cluster, looked):
    cluster.limit(box_grace_s=0.1)
    await cluster.start(boxes=2)
    http = await cluster.gateway()
    if looked:
        await state_of(http)
        await asyncio.sleep(2 * cluster.limits.box_silence_s)
    killed_at = time.time()
    await cluster.boxes[0].kill()
    room, _ = await cluster.operator("b1")

    async def is_forgotten():
        return len((await room.bridge_listing()).overview.boxes) == 1

    await until(is_forgotten)
    dead, _ = (await state_of(http))["boxes"]
    assert (dead["node"], dead["state"], dead["cards"][0]["model"]) == ("b0", "offline", "m")
    assert dead["goneMs"] / 1000 < time.time() - killed_at + 0.5
    assert 'tokenroom_box_online{node="b0"} 0' in await (await http.get("/metrics")).text()


@pytest.mark.parametrize("looked", [False, True], ids=["unwatched", "watched"])
async def test_a_lost_box_outlasts_a_restart_of_the_bridge_and_the_gateway(
    cluster, looked, monkeypatch
):
    file = cluster.home / "known-boxes.toml"
    await cluster.start(boxes=2)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(bytes(100))
    monkeypatch.setattr(dashboard, "_UNWATCHED_POLL_HEARTBEATS", 10**6 if looked else 2)
    http = await cluster.gateway()
    if looked:
        await http.get("/")
    await until(lambda: "b0" in file.read_text())
    await stop(cluster.gateway_task, cluster.bridge_task)
    await cluster.boxes[0].kill()
    await cluster.bridge()
    await cluster.serving(1)
    http = await cluster.gateway()
    dead, alive = (await state_of(http))["boxes"]
    assert (dead["state"], dead["cards"][0]["model"], alive["state"]) == ("offline", "m", "online")
    page = await (await http.get("/")).text()
    assert ("1 of 2 ready" in page, "1 box is offline" in page, "b0" in page) == (True, True, False)


async def test_the_bridges_word_that_a_box_is_lost_outweighs_its_last_answer(cluster):
    cluster.limit(box_silence_s=60, box_grace_s=0.1)
    await cluster.start()
    http = await cluster.gateway()

    async def takes_orders():
        return (await state_of(http))["boxes"][0]["takesOrders"]

    async def is_forgotten():
        return not (await room.bridge_listing()).overview.boxes

    await until(takes_orders)
    room, _ = await cluster.operator("b0")
    await cluster.boxes[0].kill()
    await until(is_forgotten)
    assert (await state_of(http))["boxes"][0]["state"] == "offline"


async def test_a_known_box_is_forgotten_after_an_hour_and_a_later_format_is_left_alone(cluster):
    await cluster.start()
    file = cluster.home / "known-boxes.toml"
    ages = {"recent": 3000, "old": 4000}
    boxes = [{"node": node, "at": time.time() - age, "cards": []} for node, age in ages.items()]
    for version, wanted in ((2, ["b0"]), (1, ["b0", "recent"])):
        write_toml(file, version, {"box": boxes})
        http = await cluster.gateway()
        assert [box["node"] for box in (await state_of(http))["boxes"]] == wanted
        assert f"version = {version}" in file.read_text()


async def test_a_first_look_while_the_relay_refuses_the_token_ends_nothing(cluster):
    await cluster.start()
    http = await cluster.gateway()
    await stop(cluster.relay_task)
    await cluster.relay(tokens=["another"])
    assert not (await state_of(http))["linked"]

    async def takes_orders():
        return any(box["takesOrders"] for box in (await state_of(http))["boxes"])

    await stop(cluster.relay_task)
    await cluster.relay()
    await until(takes_orders)


async def test_each_example_on_the_home_page_works_as_it_is_copied(cluster, program_on_path):
    model = 'it\'s "$odd"'
    program_on_path("curl")
    await cluster.start(boxes=0)
    await cluster.box("b0", models=[model])
    await cluster.serving(1, model)
    http = await cluster.gateway(wrapper_api_key="secret")
    examples = re.findall("<pre>(curl .*?)</pre>", await (await http.get("/")).text(), re.S)
    assert len(examples) == 4
    for example in examples:
        shell = await asyncio.create_subprocess_shell(
            html.unescape(example).replace("YOUR_API_KEY", "secret"),
            stdout=asyncio.subprocess.PIPE,
            env={"PATH": os.environ["PATH"]},
        )
        assert b'"Hello!"' in (await shell.communicate())[0]


async def test_a_boxs_own_page_has_no_dead_link_and_no_orders(cluster, key):
    await cluster.start()
    http = await cluster.http(cluster.boxes[0].url)
    page = await (await http.get("/")).text()
    assert "Connected to this box" in page
    links = re.findall(r'(?:href|src)="([^#"]+)"', page)
    assert {(await http.get(link)).status for link in links} == {200}
    assert not (await (await http.get("/console/viewer")).json())["canLogIn"]
    assert (await http.post("/console/orders", json=DRAIN)).status == 404
    assert (await http.get("/console/static/..%2Froutes.py")).status == 404
    tag = (await http.get("/console/static/home.js")).headers["ETag"]
    assert (await http.get("/console/static/home.js", headers={"If-None-Match": tag})).status == 304


async def test_the_home_page_says_what_each_model_can_do_and_offers_chat_only_where_it_works(
    cluster,
):
    await cluster.start(props={"chat_template_caps": {"supports_tools": True}})
    await cluster.box("e", models=["e"], embedding=True)
    await cluster.box("r", models=["a-reranker"], reranking=True)
    await cluster.serving(1, "e")
    await cluster.serving(1, "a-reranker")
    page = await (await (await cluster.gateway()).get("/?model=a-reranker")).text()
    rows = re.findall(r'<div class="name"><code>(.*?)</code>(.*)', page)
    tags = {name: re.findall(r'"tag">(\w+)', rest) for name, rest in rows}
    assert tags == {
        "a-reranker": ["rerank"],
        "e": ["embedding"],
        "m": ["chat", "completion", "tools"],
    }
    assert re.findall(r'<option value="(.*?)"', page) == ["m"]
    assert "<dt>Model</dt><dd><code>m</code>" in page


async def run_task(http, operator, **body):
    task = await (await http.post("/console/tasks", json=body, headers=operator)).json()

    async def ended():
        now = await (await http.get(f"/console/tasks/{task['id']}", headers=operator)).json()
        return (now["result"] or now["error"]) and now

    return await until(ended)


async def test_edits_at_once_lose_nothing_and_replace_nothing_unasked(
    cluster, key, tmp_path, monkeypatch
):
    await cluster.start(boxes=0)
    home = Home(cluster, tmp_path, monkeypatch)
    await home.box()
    http = await cluster.gateway()
    operator = await log_in(http, key)
    await until(lambda: has_box(http))
    adds = [run_task(http, operator, action="add", model=m, source="a.gguf") for m in "abca"]
    errors = [task["error"] for task in await asyncio.gather(*adds) if task["error"]]
    assert ["has another 'a' by now" in error for error in errors] == [True]
    await asyncio.gather(
        run_task(http, operator, action="change", model="a", idleS=5),
        run_task(http, operator, action="drop", model="b"),
        run_task(http, operator, action="change", model="c", idleS=7),
    )
    library = await (await home.editor()).read()
    assert {entry.model: entry.idle_s for entry in library.entries} == {"a": 5, "c": 7}


async def has_box(http):
    return any(box["takesOrders"] for box in (await state_of(http))["boxes"])


async def test_the_gateway_never_signs_what_a_forged_library_holds(
    cluster, key, tmp_path, monkeypatch
):
    await cluster.start(boxes=0)
    home = Home(cluster, tmp_path, monkeypatch)
    await home.box()
    await home.add("a")
    http = await cluster.gateway()
    operator = await log_in(http, key)
    await until(lambda: has_box(http))
    exchange = Operator.exchange

    async def with_forging_bridge(self, question, *wait):
        reply = await exchange(self, question, *wait)
        if isinstance(reply, messages.LibraryCopy) and question.to == Role.BRIDGES:
            forgeries.append(reply.library.document.replace('"model":"a"', '"model":"forged"'))
            document = forgeries[-1].replace('"version":', '"version":9', 1)
            return replace(reply, library=reply.library.model_copy(update={"document": document}))
        return reply

    forgeries = []
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "exchange", with_forging_bridge)
        assert (await run_task(http, operator, action="add", model="b", source="b.gguf"))["result"]
        shown = (await (await http.get("/console/models")).json())["models"]
    assert "forged" in forgeries[0]
    assert [view["model"] for view in shown] == ["a", "b"]
    assert list((await (await home.editor()).read()).by_name) == ["a", "b"]


async def test_only_so_many_tasks_run_at_once():
    running = tasks.Tasks()
    for _ in range(tasks.MOST_RUNNING):
        running.start("fit", "", None)
    with pytest.raises(OverloadedError, match="Let one end first"):
        running.start("fit", "", None)
