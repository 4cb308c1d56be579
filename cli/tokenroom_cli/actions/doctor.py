"""Checks the hardware, the engines and the room, for `tokenroom doctor`."""

import asyncio
from dataclasses import replace

from tokenroom import TokenroomError
from tokenroom_boxagent.attached.connect import connect
from tokenroom_boxagent.attached.spec import EngineSpec, settle_keys
from tokenroom_boxagent.engines.detect import find_local_engines
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.hardware import wake_on_lan
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_boxagent.rest.yield_check import find_meters
from tokenroom_boxagent.system.suspend import sleep_command
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_cli.actions.local_box import LocalBox
from tokenroom_cli.actions.room_checks import check_room
from tokenroom_cli.actions.status_rows import memory_text
from tokenroom_cli.output.checks import Report
from tokenroom_cli.output.terminal import command_name, print_json
from tokenroom_cli.settings import Settings
from tokenroom_common import lan


def run_checks(settings: Settings, *, as_json: bool) -> bool:
    """Print every check, each fault with its fix. Return whether all are healthy."""
    report = Report(quiet=as_json)
    asyncio.run(_check_machine(settings, report))
    _check_sleep(settings, report)
    report.section("Room")
    check_room(settings, report)
    healthy = all(check["result"] != "fault" for check in report.checks)
    if as_json:
        print_json({"healthy": healthy, "checks": report.checks})
    return healthy


async def _check_machine(settings: Settings, report: Report) -> None:
    machine = LocalBox(settings)
    await machine.builds.open()
    hardware, layout = machine.monitor.latest, machine.layout
    report.section("Hardware")
    gpus = [device for device in layout.cards if device.kind != "cpu"]
    for device in [*gpus, hardware.cpu]:
        uuid = f", {device.uuid}" if device.uuid else ""
        report.add("ok", f"card {device.id}", f"{device.name}, memory {memory_text(device)}{uuid}")
    for device in layout.unusable:
        report.add("note", f"card {device.id}", f"{device.name}, which llama-server cannot use.")
    if not gpus and not layout.unusable:
        if hardware.machine.other_gpus and machine.builds.current is None:
            report.add("note", "GPU", "There is one. llama-server will look for it with Vulkan.")
        else:
            report.add("note", "GPU", "None found. If there is one, install its driver.")
    if settings.yield_gpu or gpus:
        await _check_yielding(settings, hardware, report)
    report.section("Engines")
    await _check_llama_server(machine, report)
    await _check_attached_engines(settings, hardware, report)


async def _check_yielding(settings: Settings, hardware: Hardware, report: Report) -> None:
    try:
        attached = [EngineSpec.parse(text, settings.engine_api_key) for text in settings.engines]
    except TokenroomError:
        return  # the check of the engines reports it
    try:
        meters = await find_meters(hardware, attached, settings.limits)
    except TokenroomError as error:
        if settings.yield_gpu:
            report.fault("yielding", error.message)
        return
    for meter in meters:
        sample = await run_in_thread(meter.read)
        seen = "each program's use"
        if sample is None or sample.processes is None:
            seen = "only the whole card's load, and so a game only while its own engines are idle"
        report.add("ok", "yielding", f"On the {meter.name}, --yield-gpu sees {seen}.")


def _check_sleep(settings: Settings, report: Report) -> None:
    """`doctor` cannot see a box's flags, so only the setting makes a finding here a fault."""
    report.section("Sleep")
    unfit = "FAULT" if settings.sleep_after else "note"
    if not (cards := lan.cards_that_wake()):
        report.add(unfit, "Wake-on-LAN", "This machine is on no LAN, so nothing could wake it.")
    for name in dict.fromkeys(card.name for card in cards):
        will_wake, text = wake_on_lan.check(name)
        report.add({True: "ok", False: unfit, None: "note"}[will_wake], "Wake-on-LAN", text)
    if settings.sleep_after or settings.sleep_command:
        try:
            report.add(
                "ok", "command", f"It sleeps with {sleep_command(settings.sleep_command)[0]}."
            )
        except TokenroomError as error:
            report.fault("command", error.message)


async def _check_llama_server(machine: LocalBox, report: Report) -> None:
    builds = machine.builds
    try:
        await builds.own_build()
    except TokenroomError as error:
        report.fault("llama-server", error.message)
        return
    if builds.current is None or (detail := builds.detail()) is None:
        report.add("ok", "llama-server", "It is fetched when first needed.")
        return
    build = builds.current
    where = f", {build.program}" if build.variant else ""
    report.add("ok", "llama-server", build.title + where)
    for remark in detail.remarks:
        report.add("note", "llama-server", remark)


def _report_engine_fault(error: TokenroomError, report: Report) -> None:
    report.fault("engine", f"{error.message} Check it, or drop it from TOKENROOM_ENGINES.")


def _valid_engines(settings: Settings, report: Report) -> list[EngineSpec]:
    """Report each malformed --engine, and return the others."""
    parsed: list[EngineSpec] = []
    for text in settings.engines:
        try:
            spec = EngineSpec.parse(text, settings.engine_api_key)
            settle_keys([*parsed, spec])
            parsed.append(spec)
        except TokenroomError as error:
            _report_engine_fault(error, report)
    specs = settle_keys(parsed)
    if len(parsed) == len(settings.engines):
        return specs
    # A malformed one may be the LiteLLM that the shared key is for.
    return [replace(spec, may_hold_litellms_key=spec.may_be("lmstudio")) for spec in specs]


async def _check_attached_engines(settings: Settings, hardware: Hardware, report: Report) -> None:
    specs = _valid_engines(settings, report)
    attached = {each.address: each for spec in specs for each in (spec, *spec.studios)}
    for spec in attached.values():
        try:
            async with spec.endpoint(settings.limits) as endpoint:
                kind, engine = await connect(spec, endpoint)
                names = ", ".join(model.name for model in await engine.models()) or "no model"
            report.add("ok", kind.key, f"Attached at {spec.url}, with {names} loaded.")
        except TokenroomError as error:
            _report_engine_fault(error, report)
    for kind, url in await find_local_engines(settings.limits):
        if EngineSpec.parse(url).address not in attached:
            report.add("found", kind.key, f"To share it: {command_name()} box --engine {url}")
    best = ENGINE_KINDS[hardware.recommended_engine].title
    default = "" if best == "llama.cpp" else " The managed llama.cpp works too, with no set-up."
    report.add("note", "recommended", f"{best}.{default}")
