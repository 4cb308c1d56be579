"""The estimate of the GPUs' energy: how it is measured, and that it is counted once."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.cluster.test_monitoring import scrape
from tests.support import nvml
from tests.support.waiting import stop, until
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.energy import EnergyMeter, measure_energy
from tokenroom_boxagent.hardware.monitor import HardwareMonitor
from tokenroom_gateway.keys import KeyStore
from tokenroom_gateway.monitoring import energy_file
from tokenroom_gateway.monitoring.energy_file import ENERGY_FILE, EnergyFile, Reading
from tokenroom_gateway.monitoring.energy_recorder import EnergyRecorder
from tokenroom_protocol.cards import EnergyReport
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.options import ModelOptions
from tokenroom_protocol.overview import BoxLoad, Overview

KWH = 3_600_000


def overview(joules):
    box = BoxLoad(node="b", online=True, energy=EnergyReport(meter="a", joules=joules))
    return Overview(bridge="x", term=1, policy="p", boxes=[box])


def test_a_meter_averages_its_samples_and_skips_gaps():
    meter = EnergyMeter(longest_gap_s=30)
    meter.add({"0": 100, "1": 50}, 5)
    meter.add({"0": 300}, 15)  # the other card is given back
    meter.add({"0": 300}, 9000)  # after a suspend
    assert meter.report().joules == 2000
    assert meter.report().meter != EnergyMeter(30).report().meter


async def test_a_box_measures_only_cards_that_report_power_and_are_its_own(cluster, monkeypatch):
    box = Box("b", Limits(heartbeat_s=0.0005), ModelOptions())
    nvml.install(monkeypatch, [nvml.gpu("GPU-a")])
    await measure_energy(box, HardwareMonitor(1))
    assert "energy" not in box.report().to_payload()

    nvml.install(monkeypatch, [nvml.gpu("GPU-a", milliwatts=900_000), nvml.gpu("GPU-b")])
    box.yielded["0"] = "a game"
    cluster.run(measure_energy(box, HardwareMonitor(1)))
    first = await until(lambda: box.energy)
    await until(lambda: box.energy is not first)
    assert box.energy.joules == 0
    box.yielded.clear()
    await until(lambda: box.report().energy.joules)


def test_a_reading_counts_once_whoever_brings_it_and_when(tmp_path, monkeypatch):
    monkeypatch.setattr(energy_file, "MOST_METERS", 2)
    one, other = EnergyFile(tmp_path, 1), EnergyFile(tmp_path, 1)
    one.add([Reading("2026-01-01", "b", "a", 100), Reading("2026-01-01", "c", "a", 1)])
    other.add([Reading("2026-01-01", "b", "a", 100), Reading("2026-01-02", "b", "a", 130)])
    one.add([Reading("2026-01-02", "b", "a", 120), Reading("2026-01-02", "b", "restarted", 5)])
    one.add([Reading("2026-01-02", "b", "a", 130)])
    assert [row.joules for row in one.read("")] == [100, 1, 35]
    assert one.read("2026-01-02") == [("2026-01-02", "b", 35)]
    with closing(sqlite3.connect(one.path)) as database:
        assert database.execute("SELECT node FROM meters").fetchall() == [("b",), ("b",)]


@pytest.mark.parametrize("is_later", [False, True])
async def test_a_file_that_cannot_be_used_is_left_alone_and_caught_up(tmp_path, is_later):
    path = tmp_path / ENERGY_FILE
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    path.write_bytes(before := path.read_bytes() if is_later else b"damaged" * 99)
    recorder = EnergyRecorder(None, tmp_path, Limits())
    recorder.note(overview(7))
    assert "cannot be read" in (await recorder.read(""))[1] and path.read_bytes() == before
    path.unlink()
    (row,), warning = await recorder.read("")
    assert (row.joules, warning) == (7, None)


async def test_energy_stands_beside_the_savings_and_outlives_restarts(cluster):
    await cluster.start()
    http = await cluster.gateway()

    async def energy(path="/v1/savings", key="any"):
        return (await (await http.get(path, headers={"x-api-key": key})).json()).get("energy")

    async def reads(meter, joules):
        async def is_scraped():
            return (await scrape(http)).get(("gpu_energy_estimated_joules_total", "b0")) == joules

        cluster.boxes[0].box.energy = EnergyReport(meter=meter, joules=joules)
        await until(is_scraped)
        return (await energy())["kwh"]

    await scrape(http)
    assert await energy() is None and not (cluster.home / ENERGY_FILE).exists()
    assert await reads("a", KWH) == 1
    await stop(cluster.gateway_task)
    http = await cluster.gateway()
    assert [await reads("a", KWH), await reads("a", 2 * KWH), await reads("b", KWH)] == [1, 2, 3]
    used = await energy("/v1/usage")
    assert used["estimate"] and sum(row["kwh"] for row in used["rows"]) == 3

    await stop(cluster.gateway_task)
    limited = KeyStore(cluster.home).add("guest", ["m"], None)
    http = await cluster.gateway(wrapper_api_key="any")
    assert await energy(key=limited) is None and (await energy())["boxes"] == [
        {"node": "b0", "kwh": 3}
    ]


async def test_the_bridge_is_polled_only_once_a_meter_has_been_seen(cluster):
    class Room:
        asked = 0

        async def overview(self):
            self.asked += 1
            return overview(10)

    limits, quiet, metered = Limits(heartbeat_s=0.0001), Room(), Room()
    cluster.run(EnergyRecorder(quiet, cluster.home / "a", limits).run())
    cluster.run((recorder := EnergyRecorder(metered, cluster.home / "b", limits)).run())
    recorder.note(overview(0))
    await until(lambda: metered.asked > 2)
    (row,) = await asyncio.to_thread(EnergyFile(cluster.home / "b", 1).read, "")
    assert (quiet.asked, row.joules) == (0, 10)
