"""The members page's routes, and the gateway of an ask-only member, without a browser."""

import asyncio
import re
import time

import pytest
from structlog.testing import capture_logs

from tests.cluster.test_console_routes import log_in
from tests.support.peers import user
from tests.support.private_room import Hub, RunningForwarder
from tests.support.waiting import stop, until
from tokenroom._room_backend import RoomBackend
from tokenroom_cli.actions import invitation
from tokenroom_cli.roles import up
from tokenroom_cli.roles.gateway import GatewayRole
from tokenroom_cli.roles.relay import RelayRole
from tokenroom_common.invitation_line import InvitationLine
from tokenroom_common.link import WebSocketLink
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.monitoring.alerts import Alerts
from tokenroom_gateway.monitoring.snapshot import take_snapshot
from tokenroom_protocol.frames import Role
from tokenroom_protocol.members import Rights

ANNA = {"name": "anna", "rights": "serve"}


@pytest.fixture
async def hub(cluster):
    return await Hub(cluster).start()


async def as_operator(cluster, http):
    return await log_in(http, OperatorKey.load(cluster.home))


async def members_of(http):
    return await (await http.get("/console/member-list")).json()


async def serve_a_model(cluster):
    await cluster.bridge()
    cluster.ask, box = await cluster.client(), await cluster.box("b0")
    await cluster.serving(1)
    return box


async def test_the_operator_invites_sees_and_revokes_a_member(cluster, hub):
    await serve_a_model(cluster)
    http = await cluster.gateway()
    operator = await as_operator(cluster, http)
    with capture_logs() as logs:
        reply = await http.post("/console/invitations", json=ANNA, headers=operator)
    made = await reply.json()
    secret = InvitationLine.parse(made["line"]).secret
    assert reply.headers["Cache-Control"] == "no-store"
    assert "Only this machine" in made["where"][1]
    state = await members_of(http)
    assert [(m["name"], m["state"]) for m in state["listing"]["members"]] == [("anna", "invited")]
    files = [path.read_text() for path in cluster.home.rglob("*") if path.is_file()]
    assert not [text for text in (made["line"], secret) if text in repr([logs, state, files])]

    await (await hub.client(await hub.redeem(secret))).chat("Hello", model="m")

    async def is_counted():
        (anna,) = (await members_of(http))["listing"]["members"]
        overview = (await (await http.get("/console/state")).json())["overview"]
        askers = [request["member"] for request in overview["recent"]]
        return (anna["state"], anna["usage"]["requests"], askers) == ("online", 1, ["anna"])

    await until(is_counted)
    again = await http.post("/console/invitations", json=ANNA, headers=operator)
    assert (again.status, "a member already" in await again.text()) == (400, True)
    assert (await http.post("/console/revocations", json=ANNA, headers=operator)).status == 200
    assert (await members_of(http))["listing"]["members"] == []


async def test_members_have_the_guards_of_the_other_pages(cluster, hub):
    limited = KeyStore(cluster.home).add("guest", ["m"], None)
    http = await cluster.gateway(wrapper_api_key="secret", allowed_origins=["http://other.test"])
    operator = await as_operator(cluster, http)
    for headers, statuses in [
        ({}, [401, 403, 403]),
        ({"Authorization": f"Bearer {limited}"}, [403, 403, 403]),
        ({"Authorization": "Bearer secret"}, [200, 403, 403]),
        ({"Cookie": operator["Cookie"]}, [401, 403, 403]),
        (operator | {"Origin": "http://other.test"}, [403, 403, 403]),
        (operator | {"Sec-Fetch-Site": "same-site"}, [403, 403, 403]),
        (operator, [200, 200, 200]),
    ]:
        assert [
            (await http.get("/console/member-list", headers=headers)).status,
            (await http.post("/console/invitations", json=ANNA, headers=headers)).status,
            (await http.post("/console/revocations", json=ANNA, headers=headers)).status,
        ] == statuses
    assert (await http.get("/console/members")).status == 200  # it asks for the key itself


async def test_a_mistake_invites_nobody_and_a_race_leaves_one_invitation(cluster, hub):
    http = await cluster.gateway()
    operator = await as_operator(cluster, http)
    for mistake in [
        *({"name": name} for name in ("", "<b>", "a" * 65, 1, None)),
        *({"rights": rights} for rights in ("operator", None, [])),
        *({"address": address} for address in ("[", "ftp://x", "x:99999", "ws://[", 1)),
    ]:
        reply = await http.post("/console/invitations", json=ANNA | mistake, headers=operator)
        assert reply.status == 400, mistake
    assert (await http.post("/console/revocations", json=ANNA, headers=operator)).status == 400
    assert (await hub.listing()).members == []
    await asyncio.gather(
        *(http.post("/console/invitations", json=ANNA, headers=operator) for _ in range(8))
    )
    assert len((await hub.listing()).members) == 1


@pytest.mark.parametrize(("is_far", "address"), [(False, None), (True, None), (True, "hub.test")])
async def test_in_up_the_line_is_the_terminals_and_leads_to_the_running_relay(
    cluster, capsys, is_far, address
):
    via = RunningForwarder(cluster).start().line().text if is_far else None
    stale = cluster.settings(rvs_url=[], relay_port=0, via=via)
    gateway, relay = GatewayRole(stale), RelayRole(stale, "")
    cluster.run(up._run(stale, relay, gateway, None))
    await until(lambda: "is ready" in capsys.readouterr().out)
    http = await cluster.http(gateway.url)
    form = {"name": "anna", "rights": "ask-only", "address": address}
    reply = await http.post(
        "/console/invitations", json=form, headers=await as_operator(cluster, http)
    )
    line = InvitationLine.parse((await reply.json())["line"])

    settings, addresses = cluster.settings(rvs_url=[relay.pinned_url]), [address] if address else []
    await asyncio.to_thread(
        invitation.invite_member, settings, "ben", Rights.ASK, addresses, operator=False
    )
    printed = InvitationLine.parse(
        re.search(r"^tokenroom\S{60,}", capsys.readouterr().out, re.M)[0]
    )
    assert line == printed.model_copy(update={"secret": line.secret})
    assert line.urls[bool(address) :] == (relay.far_urls or [relay.url])
    assert ("hub.test" in line.urls[0]) == bool(address)
    assert (line.ask_only, line.keys) == (True, [OperatorKey.load(cluster.home).public])


@pytest.mark.parametrize("plain", [False, True], ids=["a relay without members", "a plain one"])
async def test_a_relay_without_members_and_a_lost_one_are_explained(cluster, plain):
    cluster.limit(list_timeout_s=1)
    await cluster.relay(plain=plain)
    http = await cluster.gateway()
    state = await members_of(http)
    assert (state["listing"], "earlier release" in state["fault"]) == (None, True)
    await stop(cluster.relay_task)

    async def is_unreachable():
        return (await members_of(http))["cause"] == "unreachable"

    await until(is_unreachable)


async def test_an_ask_only_members_gateway_serves_and_explains_the_rest(cluster, hub):
    await serve_a_model(cluster)
    http = await cluster.gateway(**hub.away(await hub.admit("anna", Rights.ASK)))
    assert "1 card ready on 1 box" in await (await http.get("/")).text()
    assert (await http.get("/health")).status == 200
    assert "tokenroom_cluster_up 1" in await (await http.get("/metrics")).text()
    chat = await http.post("/console/chat", json={"messages": user("x")})
    assert '"done"' in await chat.text()
    for path in ("/console/state", "/console/models"):
        state = await (await http.get(path)).json()
        assert (state["fault"], "may only ask" in state["refusal"]) == (None, True)
    assert (await members_of(http))["cause"] == "ask_only"


async def test_an_ask_only_member_is_not_alerted_when_a_box_leaves_its_listing(cluster, hub):
    """That is also what an idle library model looks like when it is unloaded."""
    box = await serve_a_model(cluster)
    settings = cluster.settings(**hub.away(await hub.admit("anna", Rights.ASK)))
    room = RoomBackend(WebSocketLink(settings, Role.CLIENTS), cluster.limits)
    cluster.run(room.stay_connected())
    alerts, now = Alerts(cluster.limits), time.monotonic()
    before = await until(lambda: take_snapshot(room))
    await box.kill()
    await cluster.serving(0)
    after = await take_snapshot(room)
    assert (len(before.boxes), after.boxes) == (1, [])
    for hours, snapshot in enumerate([before, after, after]):
        assert alerts.observe(snapshot.boxes_for_alerts, now + hours * 3600) is None
