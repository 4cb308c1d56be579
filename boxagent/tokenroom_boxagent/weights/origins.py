"""The places that a box fetches weights from: another box, or Hugging Face. All of it blocks."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tokenroom_boxagent.files.sources import HubSource
from tokenroom_boxagent.weights.exchange import Exchange, Mailbox
from tokenroom_boxagent.weights.window import Window
from tokenroom_protocol import messages
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.interfaces import LinkDown
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.text import printable, shorten
from tokenroom_protocol.weights import WeightFile

if TYPE_CHECKING:
    from tokenroom_boxagent.files.huggingface import RemoteFile

POLL_S = 0.1
"""How long a thread waits at most between two progress reports, at which it can be cancelled."""

Blocks = Generator[bytes, None, None]


class OriginError(SetupError):
    """A box has stopped sending. It may come back."""


@dataclass(eq=False)
class Origin(ABC):
    name: str
    bytes_per_s: float | None = field(default=None, init=False)
    """Its last measured speed."""
    wrong_files: int = field(default=0, init=False)
    """How often a file that it had a part in did not match the library."""

    @abstractmethod
    def blocks(self, file: WeightFile, start: int, end: int) -> Blocks:
        """Yield a range of a file, in order."""


@dataclass(eq=False)
class HubOrigin(Origin):
    source: HubSource
    _files: "list[RemoteFile] | None" = None

    def locate(self, file: WeightFile) -> "RemoteFile":
        """Return the hub's file with this content. Raise if it has none, or cannot be asked."""
        from tokenroom_boxagent.files import huggingface

        if self._files is None:
            self._files = huggingface.find_model_once(self.source.repo, self.source.quant)
        for remote in self._files:
            if remote.size == file.size and remote.sha256 in (file.sha256, None):
                return remote
        raise SetupError(
            f"{self.source.repo} has changed on Hugging Face, and no longer has the library's "
            f"{file.name}. Add the model to the library again."
        )

    def blocks(self, file: WeightFile, start: int, end: int) -> Blocks:
        from tokenroom_boxagent.files import huggingface

        return huggingface.stream_range(self.locate(file), start, end)


@dataclass(eq=False)
class BoxOrigin(Origin):
    address: str
    exchange: Exchange
    limits: Limits
    while_waiting: Callable[[], None]
    files: set[str] = field(default_factory=set)
    """The SHA-256s that it has offered since it last failed."""
    _ticket: str | None = None
    _window: Window | None = None

    def blocks(self, file: WeightFile, start: int, end: int) -> Blocks:
        with self.exchange.mailbox() as mailbox:
            window = self._open(file, mailbox)
            asked: deque[tuple[int, float]] = deque()  # the length and time of each open request
            asked_to = start
            while start < end:
                while asked_to < end and asked_to - start + window.block_bytes <= window.size:
                    length = min(window.block_bytes, end - asked_to)
                    asked.append((length, time.monotonic()))
                    self._read(file, asked_to, length, mailbox)
                    asked_to += length
                length, asked_at = asked.popleft()
                data, arrived_at = self._block(start, length, mailbox)
                window.note(length, arrived_at - asked_at)
                start += length
                yield data

    def hash_of(self, file: WeightFile, start: int, length: int) -> bytes:
        """Ask for the SHA-256 of a range."""
        with self.exchange.mailbox() as mailbox:
            self._open(file, mailbox)
            self._read(file, start, length, mailbox, hash_only=True)
            return self._block(start, 32, mailbox)[0]

    def _open(self, file: WeightFile, mailbox: Mailbox) -> Window:
        """Get a ticket, unless we have one. Its round trip shows how fast the empty line is."""
        if self._window is None:
            asked_at = time.monotonic()
            self.exchange.send(
                messages.FindWeights(
                    request_id=mailbox.request_id, to=self.address, files=[file.sha256]
                )
            )
            offer, arrived_at = self._reply(mailbox)
            if not isinstance(offer, messages.WeightsOffer) or offer.ticket is None:
                raise self._failure("no longer offers the file")
            self._ticket, self._window = offer.ticket, Window(self.limits, arrived_at - asked_at)
        return self._window

    def _read(
        self, file: WeightFile, start: int, length: int, mailbox: Mailbox, hash_only: bool = False
    ) -> None:
        read = messages.ReadWeights(
            request_id=mailbox.request_id,
            to=self.address,
            ticket=self._ticket or "",
            sha256=file.sha256,
            offset=start,
            length=length,
            hash_only=hash_only,
        )
        self.exchange.send(read)

    def _block(self, start: int, length: int, mailbox: Mailbox) -> tuple[bytes, float]:
        block, arrived_at = self._reply(mailbox)
        if not isinstance(block, messages.WeightsBlock) or block.offset != start:
            raise self._failure("left out a block")
        if len(block.data) != length:
            raise self._failure("sent a block of the wrong length")
        return block.data, arrived_at

    def _reply(self, mailbox: Mailbox) -> tuple[messages.Message, float]:
        give_up_at = time.monotonic() + self.limits.copy_stall_s
        while time.monotonic() < give_up_at:
            match mailbox.take(POLL_S):
                case LinkDown(), _:
                    raise self._failure("is out of reach, as this box has lost its relay")
                case messages.RefuseWeights(reason=reason, sender=self.address), _:
                    raise self._failure(f"refused, because {printable(reason).rstrip('.')}")
                case messages.Message(sender=self.address) as message, float(arrived_at):
                    return message, arrived_at
            self.while_waiting()
        raise self._failure(f"fell silent (limit copy_stall_s: {self.limits.copy_stall_s:g})")

    def _failure(self, what: str) -> OriginError:
        self._ticket = self._window = None
        return OriginError(f"The box {shorten(self.name)!r} {what}.")
