import asyncio
import contextlib
import socket
from pathlib import Path

import structlog

from tokenroom_boxagent.attached.spec import EngineSpec
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.cards.health import watch_health
from tokenroom_boxagent.cards.pins import PinStore
from tokenroom_boxagent.cards.speed_monitor import watch_speed
from tokenroom_boxagent.engines.detect import find_local_engines
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.operator.commands import CommandRunner
from tokenroom_boxagent.operator.controller import (
    PINS_FILE,
    BoxController,
    ControllerOptions,
    running_controller,
)
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_boxagent.room.agent import Agent
from tokenroom_boxagent.serving.backend import BoxBackend
from tokenroom_cli.output.progress import ProgressDisplay
from tokenroom_cli.output.terminal import command_name, tell
from tokenroom_cli.roles import ports
from tokenroom_cli.roles.box_options import build_options, engine_options, state_folder
from tokenroom_cli.roles.http import serve_backend
from tokenroom_cli.settings import BOX_PORT, Settings
from tokenroom_common import storage
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import Link

log = structlog.get_logger()

_LAST_WORDS_S = 0.1


class BoxRole:
    def __init__(self, settings: Settings, command: str = "box") -> None:
        """With nothing configured, `up` serves the starter model and `box` waits for orders."""
        self.box = Box(settings.node, settings.limits, settings.model_options)
        self.backend = BoxBackend(self.box)
        self._settings = settings
        self._command = command
        self._controller: BoxController | None = None
        folder = state_folder(settings)
        self._has_pins = bool(PinStore(folder / PINS_FILE).pins)
        if not self._has_pins:
            _mention_other_pins(folder)
        self._is_bare = not (settings.models or settings.engines or self._has_pins)
        self.serves_starter = self._is_bare and command == "up"
        models = [
            (name, sources.from_command_line(source, settings.model_folder))
            for name, source in settings.named_sources
        ]
        specs = [EngineSpec.parse(text, settings.engine_api_key) for text in settings.engines]
        self._options = ControllerOptions(
            folder,
            build_options(settings),
            engine_options(settings),
            [(sources.STARTER_NAME, sources.STARTER_SOURCE)] if self.serves_starter else models,
            list({spec.address: spec for spec in specs}.values()),
            is_starter=self.serves_starter,
        )
        self._listener = self._bind("--box-port" if command == "up" else "--port")
        self.url = self._listener and ports.local_url("http", self._listener)

    @property
    def settled(self) -> bool:
        """Whether every card that there will be at the start is there."""
        return self._controller is not None and self._controller.has_asked_engines

    async def run(self, link: Link) -> None:
        settings = self._settings
        trust = CommandVerifier(
            link.address, self._keys, settings.limits, trust_room=settings.trust_room
        )
        with ProgressDisplay() as progress:
            async with (
                running_controller(self.box, self._options, progress) as controller,
                asyncio.TaskGroup() as group,
            ):
                self._controller = controller
                group.create_task(trust.follow_keys())
                group.create_task(Agent(self.backend, link, CommandRunner(controller, trust)).run())
                group.create_task(watch_speed(self.box))
                group.create_task(watch_health(self.box))
                if self._listener is not None:
                    group.create_task(
                        serve_backend(
                            settings, self.backend, self._listener, "box", needs_model=True
                        )
                    )
                if self._is_bare:
                    group.create_task(self._suggest_engines())
                await self._fail_if_nothing_loads()

    async def finish(self) -> None:
        self.box.close_as(CardState.RESTARTING)  # so that requests wait a little for its return
        await self.box.idle()
        await asyncio.sleep(_LAST_WORDS_S)

    def _keys(self) -> list[str]:
        """The operators' public keys. The relay on this machine may make one at any time."""
        from tokenroom_common.signing import OperatorKey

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
        await asyncio.sleep(self._settings.limits.heartbeat_s)  # a refused token comes first
        command = command_name()
        for kind, url in await find_local_engines(self._settings.limits):
            share = f"{command} {self._command} --engine {url}"
            tell(f"Found {kind.title}. To share it with the room: {share}")
        if not self.serves_starter:
            tell(f"This box has no model yet. Pin one with `{command} load`.")

    async def _fail_if_nothing_loads(self) -> None:
        """A box with saved pins or engines stays up, so that its operator can mend it from afar."""
        if self._has_pins or self._options.attached:
            return
        cards = list(self.box.cards)
        await self.box.until(lambda: all(card.state != CardState.LOADING for card in cards))
        if cards and all(card.state == CardState.FAILED for card in cards):
            raise SetupError(f"Cannot load {cards[0].model!r}: {cards[0].fault.rstrip('.')}.")


def _mention_other_pins(folder: Path) -> None:
    for other in folder.parent.glob(f"*/{PINS_FILE}"):
        with contextlib.suppress(SetupError):  # another box's damaged file is not our trouble
            if other.parent != folder and "[[pin]]" in (storage.read_text(other) or ""):
                log.info("pins_of_another_name", file=str(other), hint="--node chooses the pins")
