"""How paused, yielded, sleeping and hosted cards appear in lists, metrics, status and console."""

import asyncio
import json
import re

import pytest

from tests.cluster.test_console_routes import log_in, state_of
from tests.cluster.test_monitoring import scrape
from tests.support.sleepers import ScriptedNeighbour
from tests.support.waiting import until
from tokenroom import BadRequestError, BoxOfflineError
from tokenroom_cli.actions import status
from tokenroom_cli.actions.box_choice import choose_box
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console import box_views
from tokenroom_gateway.console.known_boxes import KnownBoxes
from tokenroom_gateway.health import Health
from tokenroom_gateway.monitoring import metrics
from tokenroom_gateway.monitoring.counters import RequestCounters
from tokenroom_gateway.monitoring.snapshot import ClusterSnapshot
from tokenroom_protocol.cards import BoxReport, ModelInfo, list_models
from tokenroom_protocol.commands import BoxStatus
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import AsleepBox, BoxLoad, CardLoad, Overview


async def states(http):
    """Each model's state, on which the three dialects must agree."""
    found = []
    for path, headers in (("/v1/models", {}), ("/v1/models", {"anthropic-version": "1"})):
        listed = (await (await http.get(path, headers=headers)).json())["data"]
        found.append({model["id"]: model["state"] for model in listed})
    listed = (await (await http.get("/api/tags")).json())["models"]
    return found[0] if found[0] == found[1] == {m["name"]: m["state"] for m in listed} else None


async def lists(http, **wanted):
    async def matches():
        return await states(http) == wanted

    await until(matches)


async def shows(http, **wanted):
    """Returns the dashboard's boxes, once they have these states."""

    async def matches():
        boxes = {box["node"]: box for box in (await state_of(http))["boxes"]}
        return {node: box["state"] for node, box in boxes.items()} == wanted and boxes

    return await until(matches)


async def test_the_operator_pauses_resumes_and_wakes_in_the_console(cluster):
    (key := OperatorKey.make()).save(cluster.home)
    await cluster.start()
    await ScriptedNeighbour(cluster).keep("pc", "big")
    http = await cluster.gateway()
    operator = await log_in(http, key)

    async def post(path, headers=operator, **body):
        return (await http.post(f"/console/{path}", json=body, headers=headers)).status

    await lists(http, m="loaded", big="asleep")
    assert [m["name"] for m in (await (await http.get("/api/ps")).json())["models"]] == ["m"]
    assert await post("orders", node="b0", action="pause") == 202
    await lists(http, m="paused", big="asleep")
    await shows(http, b0="paused", pc="asleep")
    assert (await (await http.get("/console/models")).json())["lost"] == []
    assert not re.search("offline|drained", await (await http.get("/")).text())
    seen = await scrape(http)
    assert seen["box_resting", "b0", "paused"] == seen["box_resting", "pc", "asleep"] == 1
    assert [seen["cards", state] for state in ("paused", "asleep", "draining")] == [1, 1, 0]
    assert ("box_online", "pc") not in seen and seen["box_wake_neighbours", "pc"] == 1

    assert await post("wakings", headers={}, node="pc") == 403
    assert [await post("wakings", node=node) for node in ("nobody", 7, "pc")] == [400, 400, 202]
    assert await post("orders", node="b0", action="unpause") == 202
    await lists(http, m="loaded", big="waking")
    await shows(http, b0="online", pc="waking")


async def test_status_and_orders_say_why_a_box_rests_and_how_to_end_that(cluster, capsys):
    await cluster.start()
    await ScriptedNeighbour(cluster).keep("pc", "big")
    box = cluster.boxes[0].box
    box.yielded[box.cards[0].gpu], box.stays_awake = "a game uses it", "the CPU is busy"
    box.announce_change()

    async def printed(node=None, as_json=False):
        await asyncio.to_thread(status.show, cluster.settings(), node, as_json=as_json)
        return capsys.readouterr().out

    text = await printed()
    assert re.search(r"^b0 .* m +yielded .*\npc .* big +asleep ", text, re.MULTILINE)
    for words in ("yielded: a game uses it.", "stays awake: the CPU is busy.", "wake pc`"):
        assert words in text
    assert "lost" not in text.lower() and "drain" not in text
    report = json.loads(await printed("pc", as_json=True))
    assert (report["boxes"], report["missing"], report["asleep"][0]["rest"]) == ([], [], "asleep")

    room, remote = await cluster.operator("b0")
    for boxes, node in (([remote], "pc"), ([], None)):
        with pytest.raises(BoxOfflineError, match=r"'pc' .* It sleeps.* wake pc`"):
            await choose_box(room, boxes, node)
    with pytest.raises(BadRequestError, match=r"There are: b0, pc \(asleep\)"):
        await choose_box(room, [remote], "typo")


def test_a_hosted_card_is_shown_as_leaving_the_house():
    card = CardLoad(model="gpt", hosted="openai")
    box = BoxLoad(node="b", online=True, cards=[card])
    text = str(status._Status([BoxStatus(instance_id="llm@b", node="b", models=[card])]))
    assert "Requests for gpt leave the house, to openai." in text
    assert box_views.from_bridge(box)["cards"][0]["hosted"] == "openai"
    scraped = metrics.render(RequestCounters(Limits()), ClusterSnapshot([box]), saves_usage=True)
    assert b'card_hosted{gpu="0",model="gpt",node="b",vendor="openai"} 1' in scraped


def test_a_sleeping_model_is_healthy_and_a_paused_one_says_so():
    card = CardLoad(model="m", state="draining", rest="paused")
    paused = list_models([BoxReport(instance_id="llm@b", node="b", models=[card])])
    assert "paused" in Health(paused).problem(needs_model=True)
    assert Health(paused).problem(needs_model=False) is None
    assert Health([ModelInfo(model="m", asleep=True)]).problem(needs_model=True) is None


async def test_a_sleeping_box_is_lost_only_once_it_did_not_wake_and_was_given_up(cluster):
    cluster.run((known := KnownBoxes(cluster.home)).run())

    async def lost(**lists):
        overview = Overview(bridge="b", term=1, policy="p", **lists)
        return [box.node for box in await known.lost(overview)]

    assert await lost(boxes=[BoxLoad(node="pc", online=True)]) == []
    assert await lost(asleep=[AsleepBox(node="pc", online=False)]) == []
    assert await lost() == await known.lost(None) == []  # a new bridge, and none
    assert await lost(asleep=[AsleepBox(node="pc", online=False, fault="It did not wake.")]) == []
    assert await lost() == ["pc"]
