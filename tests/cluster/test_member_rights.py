"""What each kind of member can send and receive, and what the relay vouches for."""

import json

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.cluster import TOKEN
from tests.support.peers import BaseProtocolBox, user
from tests.support.private_room import Hub
from tests.support.waiting import until
from tokenroom import ForbiddenError
from tokenroom._operator import connect_operator
from tokenroom_protocol.frames import Role, Type
from tokenroom_protocol.members import Rights

QUESTIONS = {"llm_cluster_request", "llm_cluster_models_request", "llm_cluster_cancel"}
ANSWERS = {"llm_cluster_response", "llm_cluster_models", "llm_cluster_chunk"}
ONLY_A_BRIDGE_SENDS = [
    *((kind, {}) for kind in ANSWERS),
    ("llm_cluster_models", {"bridge": {"active": True, "term": 99}}),
    ("llm_cluster_request", {"copyFor": "victim"}),
    ("llm_request", {"term": 99}),
    ("llm_request", {"job": {"requestId": "r"}}),
    ("llm_request", {"done": ["attempt"]}),
    ("llm_response", {"cancel": True}),
    ("llm_models_request", {"term": 0}),
    ("llm_models_request", {"term": 99, "library": None}),
    ("llm_models_request", {"refusal": "go away"}),
    ("llm_models_request", {"step": {}}),
    ("llm_models_request", {"recallFor": "victim"}),
]


@pytest.fixture
async def hub(cluster):
    return await Hub(cluster).start()


async def passed(sender, listener):
    """Returns what a listener has got, once the sender's earlier frames must have arrived."""
    await sender.send("llm_cluster_cancel", {"requestId": "last"})
    await listener.expect("llm_cluster_cancel", "last")
    frames, listener.frames = listener.frames[:-1], []
    return [frame for frame in frames if frame["type"] != "llm_peer_left"]


async def test_of_every_type_an_ask_only_member_sends_only_questions_to_the_bridges(hub):
    anna = await hub.program(await hub.admit("anna", Rights.ASK), "&address=anna")
    listeners = {
        role: await hub.program(TOKEN, f"&address=the-{role}&role={role}")
        for role in ("bridges", "boxes", "clients")
    }
    for to in (None, *Role, *(f"the-{role}" for role in listeners)):
        for kind in Type:
            for extra in ({}, {"weights": "find", "files": []}):
                await anna.send(kind, {"requestId": "r", **extra}, from_="anna", to=to)
    for role, listener in listeners.items():
        got = {(frame["type"], frame.get("to")) for frame in await passed(anna, listener)}
        allowed = (None, "bridges") if role == "bridges" else (None,)
        assert got == {(kind, to) for kind in QUESTIONS for to in allowed}
    assert {frame["payload"]["errorCode"] for frame in anna.frames} == {"forbidden"}
    assert "may only ask" in (await anna.expect("llm_members"))["error"]


@pytest.mark.parametrize("query", ["", "&address=anna", "&address=anna&role=legacy"])
async def test_of_every_type_an_ask_only_member_gets_only_its_own_answers(hub, query):
    anna = await hub.program(await hub.admit("anna", Rights.ASK), query)
    bridge = await hub.program(TOKEN)
    await anna.send("llm_cluster_cancel", {}, from_="anna")
    await bridge.expect("llm_cluster_cancel")
    for to in (None, *Role, "someone", "anna"):
        for kind in Type:
            await bridge.send(kind, {"requestId": "r"}, to=to)
    await bridge.send("llm_cluster_response", {"requestId": "last"}, to="anna")
    await anna.expect("llm_cluster_response", "last")
    announcement = {("llm_cluster_models", "clients")} if query == "&address=anna" else set()
    got = {(frame["type"], frame.get("to")) for frame in anna.frames}
    assert got == {(kind, "anna") for kind in ANSWERS} | announcement


async def test_a_box_gets_no_broadcast_of_a_prompt_or_an_answer_that_is_not_its_own(hub):
    box = await hub.program(await hub.admit("anna"), "&address=mine&role=boxes")
    other = await hub.program(TOKEN)
    await box.send("llm_models", {"instanceId": "llm@mine"})
    await other.expect("llm_models")
    for kind in [*QUESTIONS, *ANSWERS, "llm_response", "llm_chunk"]:
        await other.send(kind, {"requestId": "secret"})
    await other.send("llm_request", {"requestId": "secret", "targetInstance": "llm@other"})
    await other.send("llm_request", {"requestId": "to any"})
    await other.send("llm_request", {"requestId": "to it", "targetInstance": "llm@mine"})
    await box.expect("llm_request", "to it")
    assert [frame["payload"]["requestId"] for frame in box.frames] == ["to any", "to it"]


@pytest.mark.parametrize("rights", Rights)
async def test_only_a_member_invited_as_one_can_be_a_bridge(hub, rights):
    token = await hub.admit("anna", rights)
    anna, box = await hub.program(token), await hub.program(TOKEN)
    for kind, payload in ONLY_A_BRIDGE_SENDS:
        await anna.send(kind, payload, from_="anna")
    assert len(await passed(anna, box)) == (len(ONLY_A_BRIDGE_SENDS) if rights == "bridge" else 0)
    for query, allowed in [
        ("&address=b&role=bridges", rights == "bridge"),
        ("&address=bridges-0123", rights == "bridge"),
        ("&address=b&role=boxes", rights != "ask-only"),
    ]:
        if allowed:
            await hub.program(token, query)
        else:
            with pytest.raises(InvalidStatus):
                await hub.program(token, query)


async def test_the_relay_says_who_sent_a_frame_whatever_the_frame_says(hub):
    anna, stranger = await hub.program(await hub.admit("anna")), await hub.program(TOKEN)
    listener = await hub.program(TOKEN)
    for sender, truth in [(anna, "anna"), (stranger, None)]:
        await sender.send("llm_models", {})
        await sender.send("llm_models", {}, fromMember="ben")
        assert [frame.get("fromMember") for frame in await passed(sender, listener)] == [truth] * 2


@pytest.mark.parametrize("owner", ["ben", None])
async def test_a_member_cannot_use_anothers_address_even_while_that_one_is_away(hub, owner):
    token, owners = await hub.admit("anna"), await hub.admit(owner) if owner else TOKEN
    victim = await hub.program(owners, "&address=victim")
    anna, listener = await hub.program(token), await hub.program(TOKEN, "&address=b&role=bridges")
    for _ in ("connected", "away"):
        with pytest.raises(InvalidStatus):
            await hub.program(token, "&address=victim")
        reply = await anna.ask("llm_cluster_request", "llm_cluster_response", {}, from_="victim")
        assert reply["errorCode"] == "forbidden" and await passed(anna, listener) == []
        if victim.socket.close_code is None:
            await victim.close()
            await listener.expect("llm_peer_left")
    await hub.program(owners, "&address=victim")


async def test_the_addresses_of_our_own_roles_stay_theirs_across_a_restart(cluster, hub):
    token = await hub.admit("anna")
    clients = [await hub.client(t) for t in (TOKEN, await hub.admit("ben"))]
    addresses = [client._open[0]._link.address for client in clients]
    for client in clients:
        await client.close()
    await hub.restart()
    for address in addresses:
        with pytest.raises(InvalidStatus):
            await hub.program(token, f"&address={address}")


async def test_members_in_every_role_make_a_working_room(cluster, hub):
    await cluster.bridge(**hub.away(await hub.admit("standby", Rights.BRIDGE)))
    box = await cluster.box("a", settings=hub.away(await hub.admit("box")))
    token = await hub.admit("anna", Rights.ASK)
    cluster.ask, program = await hub.client(token), await hub.program(token)
    await cluster.serving(1)
    async with cluster.ask.stream("one two " * 2000) as stream:
        assert (await stream.result()).content.split() == ["one", "two"] * 2000
    assert (await program.chat("no address"))["content"] == "no address"
    listing = await program.ask(
        "llm_cluster_models_request", "llm_cluster_models", {"detail": True}
    )
    assert listing["models"] and "overview" not in listing
    gateway = await cluster.gateway(**hub.away(token))
    answer = await gateway.post("/v1/chat/completions", json={"messages": user("by HTTP")})
    assert (await answer.json())["choices"][0]["message"]["content"] == "by HTTP"
    async with connect_operator(cluster.settings(**hub.away(token))) as room:
        with pytest.raises(ForbiddenError, match="may only ask"):
            await room.boxes()
    await box.kill()
    await hub.program(await hub.admit("old box"), kind=BaseProtocolBox)
    await until(lambda: served_by(program, "old"))
    assert (await program.chat("hi"))["content"] == "old: hi"


async def served_by(program, node):
    return [card["node"] for m in await program.models() for card in m["cards"]] == [node]


async def test_a_members_box_cannot_answer_for_another_box(cluster, hub):
    await cluster.bridge()
    box = await cluster.box("a", settings=hub.away(await hub.admit("box")))
    cluster.ask, anna = await cluster.client(), await hub.program(await hub.admit("anna"))
    await cluster.serving(1)
    async with cluster.ask.stream("one PAUSE two") as stream:
        await anext(stream)
        bridge = (await cluster.ask._open[0].overview()).bridge
        attempt = {"requestId": f"{bridge}-1-1", "content": " forged"}
        await anna.send("llm_chunk", attempt | {"seq": 1}, to=bridge)
        await anna.send("llm_response", attempt | {"ok": True}, to=bridge)
        await anna.models()
        box.engine.go.set()
        assert (await stream.result()).content == "one two"


async def test_a_members_box_forgets_a_term_that_the_new_bridge_does_not_know(cluster, hub):
    await cluster.bridge()
    cluster.ask = await cluster.client()
    await cluster.serving(0)
    box = await cluster.box("a", settings=hub.away(await hub.admit("box")))
    await cluster.serving(1)
    earlier_bridge = await hub.program(TOKEN, "&address=earlier")
    await earlier_bridge.send("llm_models_request", {"term": 7}, from_="earlier", to="boxes")
    await earlier_bridge.expect("llm_response")
    assert (await cluster.ask.chat("hi")).content == "hi"
    assert (await cluster.ask._open[0].overview()).term == 1
    assert len(box.engine.requests) == 1


async def test_a_frame_that_the_members_name_makes_too_large_is_refused(cluster):
    cluster.limit(frame_bytes=100_000)
    hub = await Hub(cluster).start()
    anna, bridge = await hub.program(await hub.admit("anna")), await hub.program(TOKEN)
    frame = {"type": "llm_cluster_request", "payload": {"requestId": "r", "x": ""}}
    frame["payload"]["x"] = "x" * (100_000 - len(json.dumps(frame)))
    await anna.socket.send(json.dumps(frame))
    assert "frame_bytes" in (await anna.expect("llm_cluster_response", "r"))["error"]
    assert await passed(anna, bridge) == []
