"""Keeps the newest library that the operator has signed, in a file that outlives the hub."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common import storage
from tokenroom_protocol.errors import ForbiddenError, TokenroomError
from tokenroom_protocol.library import OUTDATED, Library, SignedLibrary

LIBRARY_FILE, _VERSION = "library.toml", 1
_SET_ASIDE_FILE = "library.old.toml"
_FIX = "If no other box has it, add the models again."


class StoredLibrary:
    def __init__(
        self,
        folder: Path,
        check_signature: Callable[[SignedLibrary], None],
        notify: Callable[[str], None],
    ) -> None:
        self._notify = notify
        self.signed: SignedLibrary | None = None
        """None unless a present key of the operator has signed what is stored."""
        self.digest = ""
        self.library = Library()
        self.on_change: Callable[[], None] = lambda: None
        self._path = folder / LIBRARY_FILE
        self._check_signature = check_signature
        self._changing = asyncio.Lock()

    async def read(self) -> None:
        """Read the file. Call it again when the operator's keys change."""
        async with self._changing:
            try:
                fields = await run_in_thread(
                    lambda: storage.read_toml(self._path, _VERSION, if_lost=_FIX)
                )
                signed = SignedLibrary.from_payload(fields) if fields else None
                if signed:
                    self._check_signature(signed)
                self._use(signed)
            except TokenroomError as error:  # the other boxes have it too
                reason = error.message.removesuffix(f" {_FIX}")
                self._notify(f"The stored library is not used. {reason} {_FIX}")
                self._use(None)

    async def accept(self, signed: SignedLibrary, *, is_edit: bool) -> None:
        """Store a library and go by it, or raise why it is refused.

        Of two edits with one version, the later is refused, so that its editor tries again. If
        boxes still differ, the bridge offers each the other's, and all choose the same.
        """
        self._check_signature(signed)
        version, digest = signed.read().version, signed.digest
        async with self._changing:
            if digest == self.digest:
                return
            loses_tie = version == self.library.version and (is_edit or digest < self.digest)
            if self.signed and (version < self.library.version or loses_tie):
                raise ForbiddenError(
                    f"The box has a newer library (version {self.library.version}, "
                    f"against {version}).",
                    {OUTDATED: True},
                )
            await run_in_thread(self._write, signed)
            self._use(signed)

    def _write(self, signed: SignedLibrary) -> None:
        with contextlib.suppress(storage.DamagedFileError):
            storage.read_toml(self._path, _VERSION)  # raises for a later release's file
        if self.signed is None:  # an unused file still says which models there were
            with contextlib.suppress(OSError):
                unused = self._path.read_bytes()
                storage.write_atomically(self._path.with_name(_SET_ASIDE_FILE), unused)
        storage.write_toml(self._path, _VERSION, signed.to_payload())

    def _use(self, signed: SignedLibrary | None) -> None:
        self.library = signed.read() if signed else Library()
        self.signed, self.digest = signed, signed.digest if signed else ""
        self.on_change()
