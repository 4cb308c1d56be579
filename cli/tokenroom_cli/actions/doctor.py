"""Checks the hardware, the engines and the room, for `tokenroom doctor`."""

import asyncio

from tokenroom import Client, ForbiddenError, TokenroomError
from tokenroom_boxagent.attached.connect import connect
from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.engines.detect import find_local_engines
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_kinds import ENGINE_KINDS
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_cli.actions.local_box import LocalBox
from tokenroom_cli.actions.status import memory_text
from tokenroom_cli.output.terminal import command_name, print_json
from tokenroom_cli.settings import Settings
from tokenroom_common.dial import display_url
from tokenroom_common.relay_check import unjoined_relays
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.text import printable


class _Report:
    """Collects the checks, and prints each one at once unless it is quiet."""

    def __init__(self, *, quiet: bool) -> None:
        self.checks: list[dict[str, str]] = []
        self._quiet = quiet
        self._section = ""

    def section(self, title: str) -> None:
        self._section = title.lower()
        if not self._quiet:
            print(title)

    def add(self, result: str, subject: str, text: str) -> None:
        check = {"section": self._section, "result": result.lower(), "subject": subject}
        self.checks.append(check | {"text": text})
        if not self._quiet:
            print(printable(f"  {result:<5}  {subject:<12}  {text}"), flush=True)

    def fault(self, subject: str, text: str) -> None:
        self.add("FAULT", subject, text)


def run_checks(settings: Settings, *, as_json: bool) -> bool:
    """Print every check, each fault with its fix. Return whether all are healthy."""
    report = _Report(quiet=as_json)
    asyncio.run(_check_machine(settings, report))
    report.section("Room")
    _check_room(settings, report)
    healthy = all(check["result"] != "fault" for check in report.checks)
    if as_json:
        print_json({"healthy": healthy, "checks": report.checks})
    return healthy


async def _check_machine(settings: Settings, report: _Report) -> None:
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
    report.section("Engines")
    await _check_llama_server(machine, report)
    await _check_attached_engines(settings, hardware, report)


async def _check_llama_server(machine: LocalBox, report: _Report) -> None:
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


async def _check_attached_engines(settings: Settings, hardware: Hardware, report: _Report) -> None:
    attached = set()
    for text in settings.engines:
        try:
            spec = EngineSpec.parse(text, settings.engine_api_key)
            attached.add(spec.address)
            async with Endpoint(spec.url, spec.api_key, settings.limits) as endpoint:
                kind, engine = await connect(spec, endpoint)
                names = ", ".join(model.name for model in await engine.models()) or "no model"
            report.add("ok", kind.key, f"Attached at {spec.url}, with {names} loaded.")
        except TokenroomError as error:
            report.fault("engine", f"{error.message} Check it, or drop it from TOKENROOM_ENGINES.")
    for kind, url in await find_local_engines(settings.limits):
        if EngineSpec.parse(url).address not in attached:
            report.add("found", kind.key, f"To share it: {command_name()} box --engine {url}")
    best = ENGINE_KINDS[hardware.recommended_engine].title
    default = "" if best == "llama.cpp" else " The managed llama.cpp works too, with no set-up."
    report.add("note", "recommended", f"{best}.{default}")


def _check_room(settings: Settings, report: _Report) -> None:
    try:
        token = settings.token
    except TokenroomError as error:
        report.fault("token", error.message)
        return
    bridge_checked = False
    for url in settings.relay_urls:
        try:
            client = Client(url, token, ca_file=settings.rvs_ca_file, limits=settings.limits)
        except ForbiddenError as error:
            report.add("ok", "relay", display_url(url))
            report.fault("token", error.message)
        except TokenroomError as error:
            fix = " Start it, open its port, or correct RVS_URL."
            report.fault("relay", error.message + (fix if error.code == "unreachable" else ""))
        else:
            with client:
                report.add("ok", "relay", display_url(url))
                report.add("ok", "token", "The relay admits it.")
                if not bridge_checked:
                    bridge_checked = True
                    _check_bridge(client, report)
    if len(settings.relay_urls) > 1 and (fault := asyncio.run(unjoined_relays(settings))):
        report.fault("relays", fault)
    if OperatorKey.load(settings.home):
        report.add("ok", "operator", "This machine holds an operator's key.")
    elif not settings.operator_keys and not settings.trust_room:
        report.add("note", "operator", "A box here takes no orders without a key. See `invite`.")


def _check_bridge(client: Client, report: _Report) -> None:
    try:
        names = ", ".join(model.model for model in client.models())
    except TokenroomError as error:
        report.fault("bridge", error.message)
    else:
        report.add("ok", "bridge", f"It lists {names}." if names else "It has no model yet.")
