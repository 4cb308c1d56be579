"""Keeps the newest library that the operator has signed, in a file that outlives the hub."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

import structlog

from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_common import storage
from tokenroom_protocol.errors import ForbiddenError, TokenroomError
from tokenroom_protocol.library import Library, SignedLibrary

log = structlog.get_logger()

LIBRARY_FILE, _VERSION = "library.toml", 1


class StoredLibrary:
    def __init__(self, folder: Path, check_signature: Callable[[SignedLibrary], None]) -> None:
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
                fields = await run_in_thread(storage.read_toml, self._path, _VERSION)
                signed = SignedLibrary.from_payload(fields) if fields else None
                if signed:
                    self._check_signature(signed)
                self._use(signed)
            except TokenroomError as error:  # the other boxes have it too
                log.warning("library_not_used", file=str(self._path), reason=error.message)
                self._use(None)

    async def accept(self, signed: SignedLibrary) -> None:
        """Store a library and go by it, or raise why it is refused."""
        self._check_signature(signed)
        version, digest = signed.read().version, signed.digest
        async with self._changing:
            if digest == self.digest:
                return
            # Of two with one version, all boxes choose the same.
            if self.signed and (version, digest) < (self.library.version, self.digest):
                raise ForbiddenError(
                    f"The box has a newer library (version {self.library.version}, "
                    f"against {version})."
                )
            await run_in_thread(self._write, signed)
            self._use(signed)

    def _write(self, signed: SignedLibrary) -> None:
        with contextlib.suppress(storage.DamagedFileError):
            storage.read_toml(
                self._path, _VERSION
            )  # raises for a later release's file, which stays
        storage.write_toml(self._path, _VERSION, signed.to_payload())

    def _use(self, signed: SignedLibrary | None) -> None:
        self.library = signed.read() if signed else Library()
        self.signed, self.digest = signed, signed.digest if signed else ""
        self.on_change()
