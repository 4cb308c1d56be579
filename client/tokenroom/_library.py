"""The operator's work on the library: reads it from the room, changes it, and signs it."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tokenroom._operator import Operator, RemoteBox
from tokenroom_common import signing
from tokenroom_protocol import messages
from tokenroom_protocol.cards import LOADED_STATES
from tokenroom_protocol.commands import CommandType, Operation, Order, Receipt
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError, TokenroomError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.identity import Holder
from tokenroom_protocol.library import (
    FIRST_BOX_VERSION,
    MOST_ENTRIES,
    OUTDATED,
    Entry,
    Inspection,
    Library,
    SignedLibrary,
)
from tokenroom_protocol.text import shorten

_HUB_TRIES = 3  # one box may be cut off from the hub, but a typo fails on all of them
_BRIDGE_WAIT_S = 0.5
_EDIT_TRIES, _EDIT_PAUSE_S = 12, 0.1


@dataclass
class LibraryEditor:
    operator: Operator
    boxes: list[RemoteBox]
    other_keys: Collection[str] = ()
    """The public keys of the room's other operators."""
    warnings: list[str] = field(default_factory=list)
    """What the operator should know about the changes so far."""

    @property
    def _able_boxes(self) -> list[RemoteBox]:
        able = [b for b in self.boxes if (a := b.status.agent) and a.version >= FIRST_BOX_VERSION]
        if not able:
            problem = "Every box runs an older tokenroom" if self.boxes else "No box answers"
            fix = "Upgrade one" if self.boxes else "Start one with `tokenroom box`, or `wake` one"
            raise BadRequestError(f"{problem}, and the boxes keep the library. {fix}.")
        return able

    async def read(self, also_from: Collection[str | None] = ()) -> Library:
        """Return the newest library that an operator has signed. Any member may claim another."""
        holders = {b.status.library.digest: b.address for b in self.boxes if b.status.library}
        addresses = {*holders.values(), *also_from}
        questions = [self.operator.exchange(messages.AskLibrary(to=to)) for to in addresses]
        # The bridge still has it while the boxes that stored it are off.
        from_bridge = self.operator.exchange(messages.AskLibrary(to=Role.BRIDGES), _BRIDGE_WAIT_S)
        found = []
        for reply in await asyncio.gather(*questions, from_bridge):
            if isinstance(reply, messages.LibraryCopy) and self._is_trusted(reply.library):
                with contextlib.suppress(BadRequestError):
                    found.append((reply.library.read(), reply.library.digest))
        return max(found, key=lambda f: (f[0].version, f[1]))[0] if found else Library()

    async def add(
        self,
        model: str,
        order: Order,
        on_progress: Callable[[Operation], None],
        *,
        node: str | None = None,
        copies: int = 0,
        idle_s: float | None = None,
    ) -> Entry:
        """Add a model, or replace the one of that name. `order` has its source and options."""
        entry = await self.describe(
            model, order, on_progress, node=node, copies=copies, idle_s=idle_s
        )
        await self.put(entry)
        return entry

    async def describe(
        self,
        model: str,
        order: Order,
        on_progress: Callable[[Operation], None],
        *,
        node: str | None = None,
        copies: int = 0,
        idle_s: float | None = None,
    ) -> Entry:
        """Return the entry for a source, without adding it. Hashing its files can take minutes."""
        policy = {"model": model, "copies": copies, "idleS": idle_s, "added": int(time.time())}
        found = await self._inspect(order.model_copy(update={"inspect": True}), node, on_progress)
        return Entry.from_payload(order.to_payload() | found.to_payload() | policy)

    async def put(self, entry: Entry) -> None:
        """Add an entry from `describe`, or replace the one of that name."""
        self._check_name(entry)
        model, library = entry.model, await self.read()
        if model not in library.by_name and len(library.entries) >= MOST_ENTRIES:
            raise BadRequestError(f"The library is full at {MOST_ENTRIES} models. Drop one.")
        await self._publish(library, library.by_name | {model: entry})

    async def change(self, model: str, **policy: object) -> Entry:
        """Change an entry's `copies` or `idleS`. Its loaded copies stay as they are."""
        library = await self.read()
        entry = Entry.from_payload(_entry_named(model, library).to_payload() | policy)
        await self._publish(library, library.by_name | {model: entry})
        return entry

    async def drop(self, model: str) -> None:
        library = await self.read()
        dropped = _entry_named(model, library)
        await self._publish(library, {e.model: e for e in library.entries if e is not dropped})

    async def _inspect(
        self, order: Order, node: str | None, on_progress: Callable[[Operation], None]
    ) -> Inspection:
        """Ask the boxes which files a source stands for."""
        boxes = [box for box in self._able_boxes if node in (None, box.status.node)]
        if not boxes:
            raise BadRequestError(f"No box of this release is called {shorten(node or '')!r}.")

        async def ask(box: RemoteBox) -> Inspection | TokenroomError:
            try:
                result = await self.operator.command(
                    box, CommandType.LOAD, order, on_progress, lambda _: None
                )
            except TokenroomError as error:
                return error
            return result.inspection or BadRequestError("The box did not describe the model.")

        answers: dict[str, Inspection | TokenroomError] = {}
        if (order.source or "").startswith("hf:"):
            for box in sorted(boxes, key=lambda box: not _uses(box, order.source))[:_HUB_TRIES]:
                answers[box.status.node] = answer = await ask(box)
                if isinstance(answer, Inspection):
                    break
        else:
            nodes = [box.status.node for box in boxes]
            answers = dict(zip(nodes, await asyncio.gather(*map(ask, boxes)), strict=True))
        return _agreed(order.source or "", answers)

    def _check_name(self, entry: Entry) -> None:
        """Refuse a bad name, or an embedding model under another's. Warn of other clashes."""
        if entry.model != entry.model.strip() or not entry.model.isprintable():
            raise BadRequestError(
                f"The name {shorten(entry.model)!r} has a control character, or a space at one "
                "end. Choose one that can be typed."
            )
        identity = entry.traits.identity
        for box in self.boxes:
            for card in box.status.models:
                is_pin = card.unpinned_mib is None and card.state in LOADED_STATES
                if not (is_pin and card.model == entry.model and identity and card.identity):
                    continue
                if card.identity.differs_from(identity):
                    pin = Holder(node=box.status.node, gpu=card.gpu, identity=card.identity)
                    clash = f"{entry.model!r} is pinned as a different model, {pin.describe()}."
                    if identity.is_exclusive and card.identity.is_exclusive:
                        raise BadRequestError(
                            f"{clash} Their {identity.output_name} cannot be mixed. "
                            "Choose another name, or unload that first."
                        )
                    self.warnings.append(f"{clash} The pin answers while it serves.")

    async def _publish(self, before: Library, entries: dict[str, Entry]) -> None:
        """Have the boxes store these entries. If another edit came first, apply ours on top."""
        old, boxes = before.by_name, self._able_boxes
        changed = {name: entry for name, entry in entries.items() if entry != old.get(name)}
        dropped = old.keys() - entries.keys()
        for _ in range(_EDIT_TRIES):
            signed = self._sign(before.version + 1, entries)
            errors = await asyncio.gather(*(self._hand_to(box, signed) for box in boxes))
            refusals = {box.address: e for box, e in zip(boxes, errors, strict=True) if e}
            ahead = [address for address, e in refusals.items() if e.details.get(OUTDATED)]
            if not ahead:
                break
            await asyncio.sleep(random.uniform(0, _EDIT_PAUSE_S))  # or both would collide again
            newest = await self.read(also_from=ahead)
            if newest.version <= before.version:  # it is not signed by an operator that we know
                break
            before = newest
            entries = {n: e for n, e in (newest.by_name | changed).items() if n not in dropped}
        else:
            raise BadRequestError("Other commands keep changing the library. Try again.")
        if all(errors) and errors[0]:
            raise errors[0]
        self.warnings += [
            f"The box {box.status.node!r} did not take it: {error.message}"
            for box, error in zip(boxes, errors, strict=True)
            if error
        ]

    def _sign(self, version: int, entries: dict[str, Entry]) -> SignedLibrary:
        if len(entries) > MOST_ENTRIES:
            raise BadRequestError(f"The library is full at {MOST_ENTRIES} models. Drop one.")
        library = Library(version=version, entries=[entries[name] for name in sorted(entries)])
        signed = SignedLibrary.unsigned(library)
        if key := self.operator.key:
            signed = signed.model_copy(update={"signature": key.sign(signed.signed_bytes)})
        return signed

    async def _hand_to(self, box: RemoteBox, signed: SignedLibrary) -> TokenroomError | None:
        reply = await self.operator.exchange(messages.LibraryCopy(to=box.address, library=signed))
        if not isinstance(reply, messages.BoxResponse):
            return BoxOfflineError(f"The box {box.status.node!r} did not answer. Try again.")
        receipt = reply.outcome.read(Receipt)
        return receipt if isinstance(receipt, TokenroomError) else None

    def _is_trusted(self, signed: SignedLibrary) -> bool:
        """Without a key we sign nothing, so nothing forged can gain a signature from us."""
        if self.operator.key is None:
            return True
        keys, signature = [self.operator.key.public, *self.other_keys], signed.signature or ""
        return any(signing.is_signed_by(key, signature, signed.signed_bytes) for key in keys)


def _entry_named(model: str, library: Library) -> Entry:
    if entry := library.by_name.get(model):
        return entry
    names = shorten(", ".join(library.by_name), 600)
    has = f"It has: {names}." if names else "It is empty."
    raise BadRequestError(f"The library has no model {shorten(model)!r}. {has}")


def _uses(box: RemoteBox, source: str | None) -> bool:
    if (detail := box.status.detail) is None:
        return False
    return source in [card.source for card in detail.cards] + [m.source for m in detail.stored]


def _agreed(source: str, answers: dict[str, Inspection | TokenroomError]) -> Inspection:
    """Return what the boxes that have a source say about it, or raise if they differ."""
    found = {node: answer for node, answer in answers.items() if isinstance(answer, Inspection)}
    if len({inspection.weights.digest for inspection in found.values()}) > 1:
        raise BadRequestError(
            f"{shorten(source)!r} is not the same file on {shorten(' and '.join(found), 600)}. "
            "Say whose you mean with --node."
        )
    if found:
        return next(iter(found.values()))
    errors = {node: error for node, error in answers.items() if isinstance(error, TokenroomError)}
    if len({error.message for error in errors.values()}) == 1:
        raise next(iter(errors.values()))
    causes = " ".join(f"{node}: {error.message}" for node, error in errors.items())
    raise BadRequestError(f"No box can use {shorten(source)!r}. {shorten(causes, 1500)}")
