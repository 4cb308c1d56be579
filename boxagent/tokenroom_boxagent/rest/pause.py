"""Pauses and resumes a box, for the operator or for the machine's owner."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from tokenroom_boxagent.attached.attachment import Attachment
from tokenroom_boxagent.cards.box import Box
from tokenroom_boxagent.managed.running_engines import RunningEngines
from tokenroom_boxagent.rest import pause_files
from tokenroom_boxagent.rest.pause_files import WISH_FILE, Receipt, Wish
from tokenroom_boxagent.system.threads import Progress, run_in_thread
from tokenroom_protocol.cards import CardState
from tokenroom_protocol.commands import NoticeKind
from tokenroom_protocol.errors import RequestCancelledError, SetupError
from tokenroom_protocol.text import shorten

log = structlog.get_logger()

_POLL_S = 0.02
_FILE_CHECKS_PER_HEARTBEAT = 4
_Say = Callable[[str], Awaitable[None]]


@dataclass
class Pause:
    _box: Box
    _folder: Path
    _engines: RunningEngines
    _attachments: list[Attachment]
    _wish: Wish = field(default_factory=Wish)
    _changing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def restore(self) -> None:
        """Be paused again after a restart. Call it before any engine starts."""
        await self._take_wish()

    async def follow_owner(self) -> None:
        """Until cancelled, obey the file in which the machine's owner pauses and resumes."""
        seen: object = None
        async with asyncio.TaskGroup() as group:
            while True:
                if (stamp := _stamp(self._folder / WISH_FILE)) != seen:
                    seen = stamp
                    await self._take_wish()
                    group.create_task(self._write_receipts(self._wish))
                await asyncio.sleep(self._box.limits.heartbeat_s / _FILE_CHECKS_PER_HEARTBEAT)

    async def obey_operator(self, progress: Progress, *, paused: bool) -> str:
        async def say(task: str) -> None:
            progress(task, 0, 0)

        async with self._changing:
            self._apply(await run_in_thread(pause_files.write_wish, self._folder, paused=paused))
        return await self._outcome(self._wish, say)

    async def _take_wish(self) -> None:
        try:
            async with self._changing:
                self._apply(await run_in_thread(pause_files.read_wish, self._folder))
        except SetupError as error:
            self._box.notify(NoticeKind.REST, WISH_FILE, error.message)

    def _apply(self, wish: Wish) -> None:
        self._wish, box = wish, self._box
        if wish.paused != box.is_paused:
            log.info("box_paused" if wish.paused else "box_resumed")
            box.is_paused = wish.paused
            box.note_activity()
            box.announce_change()

    async def _write_receipts(self, wish: Wish) -> None:
        async def say(message: str, *, is_final: bool = False) -> None:
            receipt = Receipt(id=wish.id, message=message, is_final=is_final)
            async with self._changing:
                if self._wish == wish:  # or it would replace the receipt of a later one
                    await run_in_thread(pause_files.write_receipt, self._folder, receipt)

        with contextlib.suppress(RequestCancelledError, SetupError):  # the pause holds without one
            await say(await self._outcome(wish, say), is_final=True)

    async def _outcome(self, wish: Wish, say: _Say) -> str:
        """Wait until a wish has come true, and return what to tell the one who made it."""
        box, limits = self._box, self._box.limits
        if not wish.paused:
            await say("Loading the pins again")
            await self._until(wish, lambda: not self._starting(), limits.engine_start_s)
            failed = (c for c in box.cards if c.state == CardState.FAILED)
            faults = [f"{card.model!r} did not come back: {card.fault}" for card in failed]
            return shorten(" ".join([f"{box.node!r} takes requests again.", *faults]), 2000)
        if any(card.in_flight for card in box.cards):
            await say(
                f"Moving answers. One that no other card can take gets {limits.pause_grace_s:g} s"
            )
        longest_s = limits.pause_grace_s + limits.engine_stop_s
        await self._until(wish, lambda: not self._holding_memory(), longest_s)
        if holders := self._holding_memory():
            return f"{box.node!r} is paused, but has yet to unload {shorten(', '.join(holders))}."
        theirs = " Models that other programs loaded stay as they are." if self._attachments else ""
        return f"{box.node!r} is paused, and has freed its memory.{theirs}"

    async def _until(self, wish: Wish, condition: Callable[[], bool], timeout_s: float) -> None:
        give_up_at = time.monotonic() + timeout_s
        while self._wish == wish and not condition() and time.monotonic() < give_up_at:  # noqa: ASYNC110 (attached engines announce nothing)
            await asyncio.sleep(_POLL_S)
        if self._wish.paused != wish.paused:
            raise RequestCancelledError("A later `pause` or `resume` has taken this one's place.")

    def _starting(self) -> bool:
        return any(
            card.state in (CardState.LOADING, CardState.RESTARTING)
            for card in self._box.cards
            if not self._box.gives_back(card.gpu)
        )

    def _holding_memory(self) -> list[str]:
        managed = [e.pin.model for e in self._engines.including_starting if e.is_running]
        attached = sorted({name for a in self._attachments for name in a.owned_models})
        return managed + attached + [card.model for card in self._box.cards if card.in_flight]


def _stamp(path: Path) -> object:
    """Return a value that changes whenever the file is replaced."""
    with contextlib.suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_mtime_ns
    return None
