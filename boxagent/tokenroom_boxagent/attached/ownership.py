"""Records which of a shared engine's models this agent loaded, and locks out other agents."""

import asyncio
import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import structlog
from pydantic import TypeAdapter, ValidationError

from tokenroom_boxagent.attached.planner import OwnedModel
from tokenroom_boxagent.system import locks
from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError

log = structlog.get_logger()

_VERSION = 1
# Not the home folder, nor $TMPDIR: agents of all users and homes must meet at one lock.
LOCK_FOLDER = Path("/tmp")


class Ownership:
    """The record is on disk, so that it survives a crash. Opening it blocks: use a thread."""

    def __init__(self, state_folder: Path, address: str) -> None:
        digest = hashlib.sha256(address.encode()).hexdigest()[:16]
        self._path = state_folder / f"loaded-{digest}.toml"
        self._lock_path = LOCK_FOLDER / f"tokenroom-engine-{digest}.lock"
        self._address = address
        self._lock: contextlib.ExitStack | None = None
        # One thread keeps the writes in order, even if the task that awaits one is cancelled.
        self._disk = ThreadPoolExecutor(1, "tokenroom-loaded-file")
        self._changing = asyncio.Lock()
        self.models = self._read()

    def _read(self) -> dict[str, OwnedModel]:
        try:
            saved = storage.read_toml(self._path, _VERSION).get("model", {})
            return TypeAdapter(dict[str, OwnedModel]).validate_python(saved)
        except (storage.DamagedFileError, ValidationError):
            # Owning nothing is safe: what we had loaded now counts as another program's.
            log.warning("damaged_file_rebuilt", file=str(self._path))
            with contextlib.suppress(SetupError):
                self._write({})
            return {}

    @property
    def locked(self) -> bool:
        return self._lock is not None

    async def lock(self) -> bool:
        """Try to become the one agent on this machine that manages the engine."""
        if self._lock is None:
            held = contextlib.ExitStack()
            attempt = self._disk.submit(locks.try_lock, self._lock_path, held)
            try:
                if await asyncio.wrap_future(attempt):
                    self._lock = held
            except asyncio.CancelledError:
                self._disk.submit(held.close)  # the thread may still get the lock
                raise
        return self.locked

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    async def claim(self, name: str, owned: OwnedModel) -> None:
        async with self._changing:
            await self._save(self.models | {name: owned})

    async def disown(self, *names: str) -> None:
        async with self._changing:
            await self._save({n: owned for n, owned in self.models.items() if n not in names})

    async def _save(self, models: dict[str, OwnedModel]) -> None:
        if models != self.models:
            await asyncio.wrap_future(self._disk.submit(self._write, models))
            self.models = models

    def _write(self, models: dict[str, OwnedModel]) -> None:
        table = {name: asdict(owned) for name, owned in models.items()}
        storage.write_toml(self._path, _VERSION, {"engine": self._address, "model": table})
