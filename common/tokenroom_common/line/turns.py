"""Decides which large frame sends the next piece: owners take turns, and so do their frames."""

from collections import deque
from dataclasses import dataclass, field

from tokenroom_common.line import wire
from tokenroom_common.line.lanes import Lane
from tokenroom_common.line.packer import Packer
from tokenroom_protocol.frames import Frame

# An owner gets only a part of what the receiver allows, which leaves room for the others.
_TRANSFERS_PER_OWNER = wire.OPEN_TRANSFERS // 16
_BYTES_PER_OWNER = wire.OPEN_BYTES // 4


@dataclass(eq=False)
class Transfer:
    """A large frame on its way over a line."""

    frame: Frame
    data: bytes
    lane: Lane
    owner: str
    scope: bytes
    packer: Packer | None = None
    """None until its first turn."""


@dataclass
class _Owner:
    sending: deque[Transfer] = field(default_factory=deque)
    waiting: deque[Transfer] = field(default_factory=deque)


class Turns:
    """An owner is the requester whose frames they are. A transfer opens with its first turn."""

    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}
        self._open: set[Transfer] = set()
        self._open_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._owners)

    def add(self, transfer: Transfer) -> None:
        """Give a transfer turns, also again after `pause`."""
        owner = self._owners.setdefault(transfer.owner, _Owner())
        (owner.sending if transfer in self._open else owner.waiting).append(transfer)

    def next(self) -> Transfer | None:
        """Return the transfer whose turn it is, or None if none can open."""
        for name, owner in self._owners.items():
            while owner.waiting and self._has_room(owner):
                self._open.add(transfer := owner.waiting.popleft())
                self._open_bytes += len(transfer.data)
                owner.sending.append(transfer)
            if owner.sending:
                self._owners[name] = self._owners.pop(name)
                owner.sending.rotate()
                return owner.sending[0]
        return None

    def pause(self, transfer: Transfer) -> None:
        """Give a transfer no more turns. It stays open until `close`."""
        owner = self._owners[transfer.owner]
        (owner.sending if transfer in self._open else owner.waiting).remove(transfer)
        if not owner.sending and not owner.waiting:
            del self._owners[transfer.owner]

    def close(self, transfer: Transfer) -> None:
        if transfer in self._open:
            self._open.remove(transfer)
            self._open_bytes -= len(transfer.data)

    def _has_room(self, owner: _Owner) -> bool:
        return (
            len(self._open) < wire.OPEN_TRANSFERS
            and self._open_bytes < wire.OPEN_BYTES
            and len(owner.sending) < _TRANSFERS_PER_OWNER
            and sum(len(transfer.data) for transfer in owner.sending) < _BYTES_PER_OWNER
        )
