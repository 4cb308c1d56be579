"""Builds the box from the settings, and serves its own HTTP port."""

import asyncio
import contextlib
import socket
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.attached.spec import hide_vendor_keys, parse_engines
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.pins import PINS_FILE, PinStore
from tokenroom_boxagent.engines.detect import find_local_engines
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.operator.controller import ControllerOptions
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_boxagent.room.service import BoxService
from tokenroom_cli.home.box_folder import state_folder
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.box_options import (
    build_options,
    engine_options,
    sleep_options,
)
from tokenroom_cli.roles.http import build_app
from tokenroom_cli.settings import BOX_PORT, Settings
from tokenroom_common import storage
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.server import serve_http
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import Link

log = structlog.get_logger()


class BoxRole:
    def __init__(self, settings: Settings, command: str = "box") -> None:
        """Build the box and bind its port. If it has no model, `up` gives it the starter model."""
        self._settings = settings
        self._command = command
        folder = state_folder(settings)
        has_pins = bool(PinStore(folder / PINS_FILE).pins)
        if not has_pins:
            _log_other_boxes_pins(folder)
        self._is_unconfigured = not (settings.models or settings.engines or has_pins)
        self.serves_starter = self._is_unconfigured and command == "up"
        engine = engine_options(settings)
        models = [
            (name, sources.from_command_line(source, engine.model_folders))
            for name, source in settings.named_sources
        ]
        specs = parse_engines(settings.engines, settings.engine_api_key)
        hide_vendor_keys(specs)
        options = ControllerOptions(
            folder,
            build_options(settings),
            engine,
            [(sources.STARTER_NAME, sources.STARTER_SOURCE)] if self.serves_starter else models,
            list({spec.address: spec for spec in specs}.values()),
            is_starter=self.serves_starter,
            yields_gpus=settings.yield_gpu,
            sleep=sleep_options(settings, hosts_hub=command == "up"),
        )
        box = Box(settings.node, settings.limits, settings.model_options)
        self.service = BoxService(box, options, has_pins=has_pins)
        self._listener = self._bind("--box-port" if command == "up" else "--port")
        self.url = self._listener and ports.local_url("http", self._listener)

    async def run(self, link: Link) -> None:
        settings = self._settings
        verifier = CommandVerifier(
            link.address, self._operator_keys, settings.limits, trust_room=settings.trust_room
        )
        side_tasks = [self._suggest_engines] if self._is_unconfigured else []
        if self._listener:
            side_tasks.append(partial(self._serve_http, self._listener))
        with ProgressDisplay() as progress:
            await self.service.run(link, verifier, progress, side_tasks)

    async def _serve_http(self, listener: socket.socket) -> None:
        app = build_app(self._settings, self.service.backend, listener, "box", needs_model=True)
        # A request also takes a file for its engine. Under `up`, most files are the gateway's.
        file_share = 0.1 if self._command == "up" else 0.5
        await serve_http(app, listener, self._settings.limits, asyncio.Event(), file_share)

    def _operator_keys(self) -> list[str]:
        """Return the operators' public keys. A relay on this machine may create one at any time."""
        if self._settings.operator_keys:
            return self._settings.operator_keys
        own = OperatorKey.load(self._settings.home)
        return [own.public] if own else []

    def _bind(self, port_flag: str) -> socket.socket | None:
        settings = self._settings
        port = BOX_PORT if settings.box_port is None else settings.box_port
        try:
            return ports.bind_http(settings, settings.box_host, port, "box", port_flag)
        except ports.PortInUseError as error:
            if settings.box_port is not None:
                raise
            log.warning("box_port_skipped", reason=error.message)
            return None

    async def _suggest_engines(self) -> None:
        await asyncio.sleep(self._settings.limits.heartbeat_s)  # a token error prints first
        command = command_name()
        for kind, url in await find_local_engines(self._settings.limits):
            share = f"{command} {self._command} --engine {url}"
            tell(f"Found {kind.title}. To share it with the room: {share}")
        if not self.serves_starter:
            ways = f"`{command} load` pins one, and the library's are loaded on demand"
            tell(f"This box has no model yet. {ways}.")


def _log_other_boxes_pins(folder: Path) -> None:
    for other in folder.parent.glob(f"*/{PINS_FILE}"):
        with contextlib.suppress(SetupError):  # another box's damaged file does not concern us
            if other.parent != folder and "[[pin]]" in (storage.read_text(other) or ""):
                log.info("pins_of_another_name", file=str(other), hint="--node chooses the pins")
