"""Reads and changes the library for the models page. Each change runs as a background task."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from tokenroom._library import LibraryEditor
from tokenroom._operator import Operator, RemoteBox
from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.console.tasks import OnProgress
from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.commands import CommandType, Order
from tokenroom_protocol.errors import BadRequestError, BoxOfflineError, TokenroomError
from tokenroom_protocol.library import Library
from tokenroom_protocol.text import shorten


@dataclass(frozen=True)
class Addition:
    model: str
    order: Order
    node: str | None
    copies: int
    idle_s: float | None
    may_replace: bool


def newest_version(boxes: list[RemoteBox]) -> int:
    """Return the highest version of the library that a box says it has."""
    return max((box.status.library.version for box in boxes if box.status.library), default=0)


class LibraryEditing:
    def __init__(self, operator: Operator, other_keys: Collection[str]) -> None:
        self._operator = operator
        self._other_keys = other_keys
        self._lock = asyncio.Lock()
        """Held from reading the library to publishing it, so that no change overwrites another."""
        self._shown: Library | None = None
        self._shown_digests: set[str] = set()

    async def current(self, key: OperatorKey | None, boxes: list[RemoteBox]) -> Library:
        """Return the library to show. It is read again only if the boxes may have another."""
        if self._shown is not None and self._lock.locked():
            return self._shown
        digests = {box.status.library.digest for box in boxes if box.status.library}
        async with self._lock:
            is_same = bool(digests) and digests == self._shown_digests
            if self._shown is None or not is_same or self._shown.version < newest_version(boxes):
                editor = LibraryEditor(self._operator.with_key(key), boxes, self._other_keys)
                self._shown, self._shown_digests = await editor.read(), digests
            return self._shown

    async def add(self, key: OperatorKey, wanted: Addition, on_progress: OnProgress) -> Json:
        # Hashing can take minutes, so it happens outside the lock.
        entry = await (await self._editor(key)).describe(
            wanted.model,
            wanted.order,
            on_progress,
            node=wanted.node,
            copies=wanted.copies,
            idle_s=wanted.idle_s,
        )

        async def put(editor: LibraryEditor) -> None:
            if not wanted.may_replace and entry.model in (await editor.read()).by_name:
                raise BadRequestError(
                    f"The library has another {shorten(entry.model)!r} by now. "
                    "Add it again to replace that, or choose another name."
                )
            await editor.put(entry)

        return await self._edit(key, put)

    async def change(self, key: OperatorKey, model: str, policy: Json) -> Json:
        return await self._edit(key, lambda editor: editor.change(model, **policy))

    async def drop(self, key: OperatorKey, model: str) -> Json:
        return await self._edit(key, lambda editor: editor.drop(model))

    async def fit(self, key: OperatorKey, order: Order, on_progress: OnProgress) -> Json:
        """Ask every box on which of its cards a source would fit."""
        operator, question = self._operator.with_key(key), order.model_copy(update={"fit": True})

        async def ask(box: RemoteBox) -> Json:
            try:
                result = await operator.command(
                    box, CommandType.LOAD, question, on_progress, lambda _: None
                )
            except TokenroomError as error:
                return {"node": box.status.node, "cards": [], "error": error.message}
            return {"node": box.status.node, "cards": [f.to_payload() for f in result.fits or ()]}

        if not (boxes := await operator.boxes()):
            raise BoxOfflineError("No box answers. Start one with `tokenroom box`.")
        return {"boxes": await asyncio.gather(*map(ask, boxes))}

    async def _edit(
        self, key: OperatorKey, edit: Callable[[LibraryEditor], Awaitable[object]]
    ) -> Json:
        async with self._lock:
            editor = await self._editor(key)  # only now do the boxes report the previous change
            await edit(editor)
            self._shown, self._shown_digests = await editor.read(), set()
        return {"warnings": editor.warnings}

    async def _editor(self, key: OperatorKey) -> LibraryEditor:
        operator = self._operator.with_key(key)
        return LibraryEditor(operator, await operator.boxes(), self._other_keys)
