"""An idle box sleeps, and a neighbour wakes it. Loopback stands in for the LAN."""

import asyncio
import socket
import time
from dataclasses import replace

import pytest

from tests.support import loopback_lan
from tests.support.home import Home
from tests.support.ports import free_ports
from tests.support.waiting import stop, until
from tokenroom import BadRequestError, BoxOfflineError, ModelUnavailableError
from tokenroom._operator import connect_operator
from tokenroom._waking import wake
from tokenroom_boxagent.hardware.machine_use import MachineUse
from tokenroom_boxagent.rest import sleep
from tokenroom_cli.actions.absent_boxes import sleep_remark
from tokenroom_common import lan, neighbour
from tokenroom_common.link import WebSocketLink
from tokenroom_protocol import messages
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.sleep import Sleeper, SleeperAction

SLEEPY = {"sleep_after": 0.2, "sleep_command": "true"}
SLEEPER = loopback_lan.card(9)


class Machine(asyncio.DatagramProtocol):
    """The sleepy box's machine. While it sleeps its line is dead, and it counts magic packets."""

    def __init__(self, cluster):
        self.cluster, self.packets, self.sleeps = cluster, [], 0
        self.is_asleep, self.lost_packets = False, 0
        self.may_fall_asleep, self.woken = asyncio.Event(), asyncio.Event()
        self.may_fall_asleep.set()

    async def start(self, **changes):
        self.running = await self.cluster.box("pc", settings=SLEEPY | changes)
        self.box, self.engine = self.running.box, self.running.engine
        return self

    def datagram_received(self, data, _):
        self.packets.append(data)
        if self.is_asleep and data == b"\xff" * 6 + SLEEPER.mac * 16:
            self.lost_packets -= 1
            if self.lost_packets < 0:
                self.woken.set()

    async def suspend(self, *_):
        await self.may_fall_asleep.wait()
        line, self.sleeps = self.running.line, self.sleeps + 1
        self.woken.clear()
        line.accepting, self.is_asleep = False, True
        line.cut()
        await self.woken.wait()
        line.accepting, self.is_asleep = True, False
        return True

    async def asleep(self):
        async def is_known():
            overview = await self.cluster.ask._room().overview()
            return (
                self.is_asleep and overview.asleep and "pc" not in [b.node for b in overview.boxes]
            )

        await until(is_known)

    async def stays_awake(self, reason):
        await until(lambda: reason in (self.box.stays_awake or ""))
        assert not self.sleeps


@pytest.fixture
async def machine(cluster, monkeypatch):
    announce_port, wake_port = free_ports(2)
    loopback_lan.install(monkeypatch.setattr, 2, announce_port, wake_port)
    monkeypatch.setattr(lan, "cards_that_wake", lambda: [SLEEPER])
    machine = Machine(cluster)
    monkeypatch.setattr(sleep, "suspend", machine.suspend)
    card, _ = await asyncio.get_running_loop().create_datagram_endpoint(
        lambda: machine, (loopback_lan.BROADCAST, wake_port), family=socket.AF_INET
    )
    cluster.exits.callback(card.close)
    cluster.limit(sleep_announce_s=0.3, wake_repeat_s=0.05)
    return machine


async def without_the_hubs_help(cluster, monkeypatch):
    """Start a room whose bridge stands on another LAN."""
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("tokenroom_bridge.service.Neighbour", Deaf)
        await cluster.start(boxes=0)


class Deaf(neighbour.Neighbour):
    def take(self, message):
        pass


async def test_a_request_wakes_it_in_spite_of_lost_packets_and_a_clock_that_jumps(
    cluster, machine, monkeypatch, caplog
):
    await cluster.start(boxes=0)
    await machine.start()
    for jump_s in (10**8, -(10**8)):
        await machine.asleep()
        (listed,) = await cluster.ask.models()
        assert (listed.model, listed.asleep, listed.available) == ("m", True, 0)
        assert [(card.node, card.state) for card in listed.cards] == [("pc", "asleep")]
        assert (await cluster.ask.count_tokens("Hello")).estimated
        assert not machine.woken.is_set()

        monkeypatch.setattr(time, "time", lambda now=time.time, s=jump_s: now() + s)
        machine.lost_packets, checks = 2, machine.engine.warm_ups
        answer = await cluster.ask.chat("Hello")
        assert (answer.content, answer.attempts) == ("Hello", 1)
        assert machine.engine.warm_ups == checks + 1
    assert set(machine.packets) == {b"\xff" * 6 + SLEEPER.mac * 16}
    assert "box_offline" not in caplog.text and "failover" not in caplog.text


async def test_a_request_just_as_it_falls_asleep(cluster, machine):
    await cluster.start(boxes=0)
    machine.may_fall_asleep.clear()
    await machine.start()
    await until(lambda: machine.box.sleep_id)
    first_announcement = machine.box.sleep_id
    assert (await cluster.ask.chat("In time")).content == "In time"

    await until(lambda: machine.box.is_asleep)
    assert machine.box.sleep_id != first_announcement
    late = cluster.run(cluster.ask.chat("Too late"))
    await until(lambda: machine.packets)  # which a machine that is still awake ignores
    machine.may_fall_asleep.set()
    assert (await late).content == "Too late"
    assert machine.sleeps == 1


@pytest.mark.parametrize("neighbour_is", ["the hub", "a box"])
async def test_a_restarted_hub_still_learns_who_is_asleep(
    cluster, machine, monkeypatch, neighbour_is
):
    if neighbour_is == "a box":
        await without_the_hubs_help(cluster, monkeypatch)
        await cluster.box("other", models=["other"])
    else:
        await cluster.start(boxes=0)
    await machine.start()
    await machine.asleep()
    await until(lambda: list(cluster.home.rglob(neighbour.FILE)))
    await stop(cluster.bridge_task, cluster.relay_task)
    await cluster.relay()
    await cluster.bridge()
    assert (await cluster.ask.chat("Hello", model="m")).node == "pc"


async def test_neighbours_that_die(cluster, machine, monkeypatch):
    cluster.limit(wake_retry_s=900)
    await without_the_hubs_help(cluster, monkeypatch)
    first, second = [await cluster.box(name, models=["other"]) for name in ("first", "second")]
    await cluster.serving(2, "other")
    await machine.start()
    await machine.asleep()
    await first.kill()
    assert (await cluster.ask.chat("Hello", model="m")).node == "pc"

    await machine.asleep()
    await second.kill()
    for _ in range(2):
        with pytest.raises(BoxOfflineError, match="no neighbour that could wake it is online"):
            await cluster.ask.chat("Hello", model="m")
    await cluster.box("second", models=["other"])
    await cluster.serving(1, "other")
    async with connect_operator(cluster.settings()) as room:
        assert await wake(room, "pc") == "'pc' is awake."
        assert await wake(room, "second") == "'second' is awake already."
        with pytest.raises(BadRequestError, match="No sleeping box is called 'typo'"):
            await wake(room, "typo")


async def test_an_engine_that_the_suspend_has_broken_gets_no_request(cluster, machine):
    await cluster.start(boxes=0)
    await machine.start()
    await machine.asleep()
    machine.engine.scripts["Hi"] = (500, {"error": {"message": "the GPU has lost its memory"}})
    answer = cluster.run(cluster.ask.chat("Hello"))
    await until(lambda: machine.box.cards[0].hung.is_set())
    assert not machine.engine.requests
    answer.cancel()


async def test_a_model_of_the_library_wakes_a_box_to_load_it(
    cluster, machine, tmp_path, monkeypatch
):
    await cluster.start(boxes=0)
    home, own_box, line = (
        Home(cluster, tmp_path, monkeypatch),
        cluster.own_box,
        await cluster.line(),
    )
    sleepy = SLEEPY | {"rvs_url": [line.url]}
    monkeypatch.setattr(cluster, "own_box", lambda node, **more: own_box(node, **more, **sleepy))
    with monkeypatch.context() as in_use:
        in_use.setattr(MachineUse, "read", lambda *_: "somebody is there")
        machine.running = replace(await home.box("pc"), line=line)
        await home.add("a", "b")
    for model, hub_restarts in (("a", False), ("b", True)):
        await machine.asleep()
        if hub_restarts:
            await stop(cluster.bridge_task)
            await cluster.bridge()
            await machine.asleep()
        assert [(m.model, m.asleep) for m in await cluster.ask.models()] == [
            ("a", True),
            ("b", True),
        ]
        assert (await cluster.ask.chat("Hello", model=model)).content == "Hello"


async def test_a_paused_box_that_sleeps_is_still_known_to_be_paused(cluster, machine, monkeypatch):
    await cluster.start(boxes=0)
    with monkeypatch.context() as in_use:
        in_use.setattr(MachineUse, "read", lambda *_: "somebody is there")
        await machine.start(trust_room=True)
        await cluster.serving(1)
        await cluster.order("load", node="pc", pause=True)
    await machine.asleep()
    assert [(m.model, m.shown_state) for m in await cluster.ask.models()] == [("m", "paused")]
    with pytest.raises(ModelUnavailableError, match="'pc' is paused"):
        await cluster.ask.chat("Hello", model="m")
    (sleeper,) = (await cluster.ask._room().overview()).asleep
    assert "resume pc" in sleep_remark(sleeper) and not machine.packets


async def test_a_drained_box_announces_no_sleep(cluster, machine, monkeypatch):
    await cluster.start(boxes=0)
    with monkeypatch.context() as in_use:
        in_use.setattr(MachineUse, "read", lambda *_: "somebody is there")
        await machine.start(trust_room=True)
        await cluster.order("unload", node="pc", drain=True)
    await until(lambda: machine.box.sleep_id or "drained" in (machine.box.stays_awake or ""))
    assert not machine.box.sleep_id


async def test_what_keeps_it_awake(cluster, machine, monkeypatch):
    await without_the_hubs_help(cluster, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(lan, "is_this_machine", lambda _: True)
        await machine.start()
        await machine.stays_awake("hosts the hub")
        patch.setattr(MachineUse, "read", lambda *_: "somebody is using the desktop")
        patch.setattr(lan, "is_this_machine", lambda _: False)
        await machine.stays_awake("using the desktop")
    await machine.stays_awake("no box or hub on its LAN")
    with monkeypatch.context() as patch:
        patch.setattr(lan, "network_cards", lambda: [SLEEPER])
        await cluster.box("other", models=["other"])
        await machine.stays_awake("runs on this machine")


async def test_an_answer_or_a_download_keeps_it_awake(cluster, machine, monkeypatch):
    await cluster.start(boxes=0)
    readings = []
    monkeypatch.setattr(MachineUse, "read", lambda *_: readings.append(None))

    async def outlasts_its_time():
        readings.clear()
        await until(lambda: len(readings) > 8)
        assert not machine.sleeps

    with monkeypatch.context() as patch:
        patch.setattr("tokenroom_boxagent.weights.store.WeightStore.transfers", ["one"])
        await machine.start()
        await outlasts_its_time()
        answer = cluster.run(cluster.ask.chat("PAUSE done"))
        await until(lambda: machine.engine.paused)
    await outlasts_its_time()
    machine.engine.go.set()
    assert (await answer).content == "done"
    await machine.asleep()


async def test_a_command_that_fails_is_reported_and_the_box_serves_on(
    cluster, machine, monkeypatch
):
    async def refuse(*_):
        raise SetupError("Access denied.")

    monkeypatch.setattr(sleep, "suspend", refuse)
    await cluster.start(boxes=0)
    await machine.start()
    await until(lambda: [n for n in machine.box.notices if n.message == "Access denied."])
    assert (await cluster.ask.chat("Hello")).content == "Hello"


async def test_a_neighbour_wakes_only_boxes_of_its_lan_and_not_too_often(cluster, machine):
    cluster.limit(wake_repeat_s=900)
    await cluster.start(boxes=0)
    link, got = WebSocketLink(cluster.settings(), Role.BOXES), []
    cluster.run(link.run(got.append))
    await until(lambda: got)
    near, far, other = (Sleeper(id=f"{n}" * 32, node=f"box{n}") for n in range(3))

    def offered(sleeper, mac):
        lan.announce(SLEEPER._replace(mac=mac), sleeper.id)
        return [m for m in got if isinstance(m, messages.WakeOffer) and m.request_id == sleeper.id]

    link.send(messages.AnnounceSleep(to=Role.BRIDGES, sleeper=far))
    for sleeper, mac in ((near, b"near!!"), (other, b"other!")):
        link.send(messages.AnnounceSleep(to=Role.BRIDGES, sleeper=sleeper))
        await until(lambda s=sleeper, mac=mac: offered(s, mac))
    for sleeper in [far, near] * 20 + [other]:
        action = SleeperAction.WAKE
        link.send(messages.SleeperOrder(request_id=sleeper.id, to=Role.BRIDGES, action=action))
    await until(lambda: machine.packets and machine.packets[-1].endswith(b"other!"))
    assert [packet[6:12] for packet in machine.packets] == [b"near!!", b"other!"]
