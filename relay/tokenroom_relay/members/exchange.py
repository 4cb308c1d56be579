"""Keeps the member lists of joined relays in step. Each sends its whole list, and all merge."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import orjson

from tokenroom_protocol import frames
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.members import MemberListing
from tokenroom_relay.members import reports
from tokenroom_relay.members.member_list import Snapshot
from tokenroom_relay.members.reports import Report
from tokenroom_relay.rooms import Rooms

_WAIT_HEARTBEATS = 2


@dataclass
class _OpenQuestion:
    awaited: set[str]
    """The relays that have yet to answer."""
    answers: list[Report] = field(default_factory=list)
    is_answered: asyncio.Event = field(default_factory=asyncio.Event)


class Exchange:
    def __init__(self, rooms: Rooms, on_snapshot: Callable[[bytes, Snapshot], None]) -> None:
        self._rooms = rooms
        self._on_snapshot = on_snapshot
        self._keys = {guard.members.room: key for key, guard in rooms.guards.items()}
        self._open: dict[str, _OpenQuestion] = {}

    def announce(self) -> None:
        """Start an exchange for every room, without waiting for the answers."""
        for room in self._keys if self._rooms.mesh else ():
            self._send(self._report(room, frames.new_id("x"), is_answer=False))

    async def listing(self, key: bytes) -> MemberListing:
        """Exchange a room's list with the joined relays, and describe the outcome."""
        members, mesh = self._rooms.guards[key].members, self._rooms.mesh
        own = self._report(members.room, frames.new_id("x"), is_answer=False)
        question = self._open[own.exchange] = _OpenQuestion(set(self._rooms.relay_ids()[1:]))
        try:
            self._send(own)
            if question.awaited:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_WAIT_HEARTBEATS * self._rooms.limits.heartbeat_s):
                        await question.is_answered.wait()
        finally:
            del self._open[own.exchange]
        unconfirmed = len(question.awaited) + sum(_lacks(a, own) for a in question.answers)
        if mesh is not None and not mesh.is_connected:
            unconfirmed = max(unconfirmed, 1)
        return reports.listing(members, [own, *question.answers], unconfirmed, time.time())

    def take(self, relay_id: str, data: bytes) -> None:
        """Take another relay's report, and answer it if it is a question."""
        try:
            report = Report.from_payload(orjson.loads(data))
        except (ValueError, BadRequestError):
            return
        if (key := self._keys.get(report.room)) and report.snapshot:
            if report.hub:
                self._rooms.guards[key].add_hub(report.hub)
            self._on_snapshot(key, report.snapshot)
        if not report.is_answer:
            self._send(self._report(report.room, report.exchange, is_answer=True))
        elif (question := self._open.get(report.exchange)) and relay_id in question.awaited:
            question.awaited.remove(relay_id)
            question.answers.append(report)
            if not question.awaited:
                question.is_answered.set()

    def _report(self, room_id: str, exchange: str, *, is_answer: bool) -> Report:
        if (key := self._keys.get(room_id)) is None:
            return Report(exchange=exchange, is_answer=is_answer, room=room_id)
        guard, room = self._rooms.guards[key], self._rooms.by_key.get(key)
        online: dict[str, set[str]] = {}
        for peer in (peers := room.peers if room else ()):
            if peer.member is not None:
                online.setdefault(peer.member.id, set()).add(peer.role)
        return Report(
            exchange=exchange,
            is_answer=is_answer,
            room=room_id,
            snapshot=guard.members.snapshot(),
            hub=guard.own_hub,
            online={member: sorted(roles) for member, roles in online.items()},
            shared_token_users=guard.attendance.shared_token_users(peers),
        )

    def _send(self, report: Report) -> None:
        if self._rooms.mesh is not None:
            self._rooms.mesh.share_members(orjson.dumps(report.to_payload()))


def _lacks(answer: Report, question: Report) -> bool:
    """Return whether a relay has refused some of our changes, as for lack of the operator's key."""
    if answer.snapshot is None or question.snapshot is None:
        return False
    return not set(question.snapshot.changes) <= set(answer.snapshot.changes)
