"""Learns the library from the boxes, and passes the newest one on to those that lack it.

The bridge has no key to check a signature with. It goes by the library that most boxes hold, since
a box holds only what it has checked. So a member that forges one convinces nobody.
"""

import math
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from tokenroom_bridge.boxes.card import Box
from tokenroom_bridge.events import Action
from tokenroom_protocol import messages
from tokenroom_protocol.library import FIRST_BOX_VERSION, Library, SignedLibrary
from tokenroom_protocol.limits import Limits

_MOST_DOCUMENTS = 8
_OFFERS_APART = 15  # in units of box_silence_s, so that a box that refuses it is not flooded
_OFFERS_BEFORE_FORGETTING = 2


class _Document(NamedTuple):
    signed: SignedLibrary
    library: Library


class Documents:
    def __init__(self, limits: Limits) -> None:
        self.digest = ""
        """Of the library that the room goes by. It stays while no box is online."""
        self.library = Library()
        self.is_spreading = False
        """Whether a box has another library than ours, and should agree with us at any moment."""
        self._differs_since: dict[str, float] = {}
        """By the box's address."""
        self._held_at: dict[str, float] = {}
        """By digest: when a box last held it, or no box was online that could have."""
        self._limits = limits
        self._known: dict[str, _Document] = {}
        self._asked_at: dict[str, float] = {}
        """By digest."""
        self._offered_at: dict[tuple[str, int, str], float] = {}
        """By the box's address, its connection and the digest."""

    def take_copy(self, signed: SignedLibrary) -> None:
        if (digest := signed.digest) in self._asked_at:
            self._known[digest] = _Document(signed, signed.read())

    def answer(self, asked: messages.AskLibrary) -> list[Action]:
        if not self.digest or len(asked.request_id) > self._limits.request_id_bytes:
            return []
        signed = self._known[self.digest].signed
        return [messages.LibraryCopy(request_id=asked.request_id, to=asked.sender, library=signed)]

    def follow(self, boxes: list[Box], now: float, *, may_offer: bool) -> list[Action]:
        """Choose the room's library from the live boxes' reports, and ask for or offer copies."""
        reports = [(box, box.report.library) for box in boxes if box.report.library]
        if not reports and not self.digest:
            self.is_spreading = False
            return []
        holders = Counter(report.digest for _, report in reports)
        versions = {report.digest: report.version for _, report in reports}
        ranked = sorted(
            holders, key=lambda d: (holders[d], d == self.digest, versions[d], d), reverse=True
        )[:_MOST_DOCUMENTS]
        # An older library that most boxes hold is replaced on them by `_offer`, not here.
        if ranked and ranked[0] in self._known:
            self.digest, self.library = ranked[0], self._known[ranked[0]].library
        able = [box for box in boxes if _keeps_libraries(box)]
        self._forget_refused(holders if able else self._known, now)
        self._note_differences(able, now)
        newest = sorted(self._known, key=lambda d: (self._known[d].library.version, d))[-1:]
        self._known = {
            d: doc for d, doc in self._known.items() if d in (*ranked, self.digest, *newest)
        }
        self._asked_at = {d: at for d, at in self._asked_at.items() if d in ranked}
        actions: list[Action] = []
        for box, report in reports:
            digest, again_at = report.digest, now - self._limits.box_silence_s
            is_due = self._asked_at.get(digest, again_at) <= again_at
            if digest in ranked and digest not in self._known and is_due:
                self._asked_at[digest] = now
                actions.append(messages.AskLibrary(to=box.address))
        return actions + self._offer(able, now) if may_offer else actions

    def _forget_refused(self, held: Container[str], now: float) -> None:
        """Forget a library that no box takes, as after a change of the operator's key."""
        self._held_at = {d: now if d in held else self._held_at.get(d, now) for d in self._known}
        since = now - _OFFERS_BEFORE_FORGETTING * _OFFERS_APART * self._limits.box_silence_s
        self._known = {d: doc for d, doc in self._known.items() if self._held_at[d] > since}
        if self.digest and self.digest not in self._known:
            self.digest, self.library = "", Library()

    def _note_differences(self, boxes: list[Box], now: float) -> None:
        self._differs_since = {
            box.address: self._differs_since.get(box.address, now)
            for box in boxes
            if (box.report.library.digest if box.report.library else "") != self.digest
        }
        latest = max(self._differs_since.values(), default=-math.inf)
        self.is_spreading = now - latest < self._limits.box_silence_s

    def _offer(self, boxes: list[Box], now: float) -> list[Action]:
        since = now - _OFFERS_APART * self._limits.box_silence_s
        self._offered_at = {key: at for key, at in self._offered_at.items() if at > since}
        actions: list[Action] = []
        for box in boxes:
            agent, held = box.report.agent, box.report.library
            for digest, (signed, library) in self._known.items():
                key = box.address, agent.connection if agent else 0, digest
                is_newer = held is None or (library.version, digest) > (held.version, held.digest)
                if is_newer and key not in self._offered_at:
                    self._offered_at[key] = now
                    actions.append(messages.LibraryCopy(to=box.address, library=signed))
        return actions


def _keeps_libraries(box: Box) -> bool:
    return box.report.agent is not None and box.report.agent.version >= FIRST_BOX_VERSION
