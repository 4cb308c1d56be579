"""Records the running engines' process ids, so that the next start can kill any that remain."""

import contextlib
import os
import signal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import structlog

from tokenroom_common import storage
from tokenroom_protocol.errors import SetupError

log = structlog.get_logger()

_VERSION = 1
_SAME_START_S = 1
_EXIT_WAIT_S = 5


class PidFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._started_at: dict[str, float] = {}
        self._writer = ThreadPoolExecutor(1, "tokenroom-engines-file")
        self._last_write: Future[None] | None = None

    def kill_leftovers(self) -> None:
        """Kill the engines that an earlier run left behind. It blocks.

        The start time must match too, because a process id may have been reused.
        """
        ended = []
        for pid, started_at in self._read().items():
            with contextlib.suppress(psutil.Error, OSError, ValueError, TypeError, OverflowError):
                process = psutil.Process(int(pid))
                if abs(process.create_time() - started_at) < _SAME_START_S:
                    os.killpg(process.pid, signal.SIGKILL)
                    log.warning("leftover_engine_ended", pid=process.pid)
                    ended.append(process)
        psutil.wait_procs(ended, timeout=_EXIT_WAIT_S)  # their memory is free only after that
        self._write({})

    @contextlib.contextmanager
    def recorded(self, pid: int) -> Iterator[None]:
        with contextlib.suppress(psutil.Error):
            self._started_at[str(pid)] = psutil.Process(pid).create_time()
        self._save()
        try:
            yield
        finally:
            self._started_at.pop(str(pid), None)
            self._save()

    def _read(self) -> dict[str, Any]:
        try:
            started = storage.read_toml(self._path, _VERSION).get("started", {})
        except storage.DamagedFileError:
            started = None
        if isinstance(started, dict):
            return started
        log.warning("damaged_file_rebuilt", file=str(self._path))
        return {}

    def _save(self) -> None:
        """Write the file in the background. A write that has not begun gives way to this one."""
        if self._last_write is not None:
            self._last_write.cancel()
        self._last_write = self._writer.submit(self._write, dict(self._started_at))

    def _write(self, started_at: dict[str, float]) -> None:
        try:
            storage.write_toml(self._path, _VERSION, {"started": started_at})
        except SetupError as error:  # a full disk must not keep a model from serving
            log.warning("engine_not_recorded", reason=error.message)
