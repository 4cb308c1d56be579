"""Decides which of a room's bridges is active. Each takeover starts a higher term, which wins."""

from dataclasses import dataclass

from tokenroom_common.delays import Delays
from tokenroom_protocol.cards import AgentInfo
from tokenroom_protocol.jobs import BridgeStatus
from tokenroom_protocol.limits import Limits

_MOST_PEERS = 64
_HIGHEST_MEMBER_TERM = 2**32  # so that a higher one is always left
_BEATS_PER_HEARTBEAT = 4


@dataclass
class _Peer:
    heard_at: float
    active: bool = False
    patience_s: float | None = None
    """How long it waits for a silent bridge. None from an older one, which beats less often."""
    has_all_requests: bool = False
    others_heard_at: float | None = None
    """When someone else was first heard while it was overdue. Until then, we may be cut off."""


class Election:
    """Follows the other bridges' heartbeats, and says when this one is active.

    All times are on the clock that stops while the bridge cannot hear anyone.
    """

    def __init__(self, address: str, limits: Limits) -> None:
        self.active = False
        self.term = 0
        """Our own while we are active, and otherwise the highest that we have heard of."""
        self.peers: dict[str, _Peer] = {}
        """The other bridges, by address."""
        self.beat_s = limits.heartbeat_s / _BEATS_PER_HEARTBEAT
        """The time between our heartbeats while there is another bridge."""
        self._address = address
        self._limits = limits
        self._not_before = limits.heartbeat_s  # time for boxes and other bridges to speak
        self._is_new = True
        self._delays = Delays()
        self._believed_members: set[str] = set()
        self._last_given_up: dict[str, _Peer] = {}

    @property
    def has_ready_standby(self) -> bool:
        return any(peer.has_all_requests for peer in self.peers.values())

    def patience_s(self, listened: float) -> float:
        """Return how long a bridge may be silent. It grows while heartbeats keep coming late."""
        most_s = self._limits.bridge_silence_s
        return self._delays.patience_s(listened, most_s / 2, most_s)

    def hear(self, sender: str, status: BridgeStatus, listened: float) -> None:
        if sender not in self.peers and len(self.peers) >= _MOST_PEERS:
            return
        self._note_delay(sender, listened)
        peer, self._is_new = self.peers.setdefault(sender, _Peer(listened)), False
        peer.active, peer.heard_at, peer.others_heard_at = status.active, listened, None
        peer.patience_s = None if status.patience_ms is None else status.patience_ms / 1000
        if status.active and status.term == self.term and sender < self._address:
            self._step_down(listened + self._limits.heartbeat_s)
        self.hear_of_term(status.term, listened)
        if self.active and not status.active and status.holds is not None:
            peer.has_all_requests = not status.lacks

    def hear_anyone(self, listened: float) -> None:
        """Note that some message has arrived, which shows that our own relay works."""
        for peer in self.peers.values():
            is_overdue = listened - peer.heard_at >= self._timeout_s(peer, listened) / 3
            if is_overdue and peer.others_heard_at is None:
                peer.others_heard_at = listened

    def hear_of_box(self, agent: AgentInfo, member: str | None, listened: float) -> bool:
        """Take the term that a box has obeyed. Return False if we do not believe it.

        A member's box could unseat bridge after bridge. So it is believed only by a bridge that is
        just starting, and once if it is too old to forget its term when told to.
        """
        if member is not None and agent.term > self.term:
            is_excused = agent.version < 3 and member not in self._believed_members
            if agent.term > _HIGHEST_MEMBER_TERM or not (self._is_new or is_excused):
                return False
            self._believed_members.add(member)
        self.hear_of_term(agent.term, listened)
        return True

    def hear_of_term(self, term: int, listened: float) -> None:
        if term > self.term:
            self._step_down(listened + self._limits.heartbeat_s)
            self.term = term

    def peer_left(self, address: str) -> None:
        self.peers.pop(address, None)

    def link_up(self, listened: float) -> None:
        for peer in self.peers.values():
            peer.heard_at, peer.others_heard_at = listened, None

    def outlasts_patience(self, frozen_s: float) -> bool:
        """Return whether another bridge gives up on one that stands still for so long."""
        return frozen_s > self.beat_s and any(
            frozen_s >= (peer.patience_s or self._limits.bridge_silence_s)
            for peer in self.peers.values()
        )

    def step_down_after_freeze(self, listened: float) -> None:
        """Step down after this process stood still, since a standby will have taken over."""
        self._step_down(listened + 2 * self.beat_s)  # its heartbeats are waiting to be read
        self.link_up(listened)

    def take_over_if_due(self, listened: float) -> bool:
        for address, peer in list(self.peers.items()):
            if self._is_gone(peer, listened):
                self._last_given_up = {address: self.peers.pop(address)}
        if self.active or listened < self._not_before:
            return False
        # The boxes have obeyed a bridge, which may only be slow to greet us.
        if self._is_new and self.term and listened < self.patience_s(listened):
            return False
        if any(peer.active or address < self._address for address, peer in self.peers.items()):
            return False
        self.active, self.term, self._is_new = True, self.term + 1, False
        return True

    def _timeout_s(self, peer: _Peer, listened: float) -> float:
        is_older = peer.patience_s is None
        return self._limits.bridge_silence_s if is_older else self.patience_s(listened)

    def _is_gone(self, peer: _Peer, listened: float) -> bool:
        silent_s = listened - peer.heard_at
        if self.active:
            return silent_s >= self._limits.bridge_silence_s
        # After a stall, its heartbeat may be just behind the first message that gets through.
        if peer.others_heard_at is None or listened - peer.others_heard_at < self.beat_s:
            return False
        return silent_s >= self._timeout_s(peer, listened)

    def _note_delay(self, sender: str, listened: float) -> None:
        peer = self.peers.get(sender) or self._last_given_up.pop(sender, None)
        if peer is not None and peer.patience_s is not None:
            gap_s = listened - peer.heard_at
            if self.beat_s < gap_s < self._limits.bridge_silence_s:  # a longer one was an outage
                self._delays.add(gap_s - self.beat_s, listened)

    def _step_down(self, until: float) -> None:
        if self.active:
            self.active, self._not_before = False, until
