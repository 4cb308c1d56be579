"""Shows the progress of downloads and loads."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from tokenroom_cli.output.terminal import tell
from tokenroom_protocol.text import printable

_LINE_INTERVAL_S = 5


class ProgressDisplay:
    """Draws bars on a terminal. Elsewhere it prints a line for each step, and every few seconds."""

    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._printed_at: dict[str, float] = {}
        self._finished: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bars()

    def __call__(self, task: str, done: int, total: int) -> None:
        task = printable(task)
        if task in self._finished:
            return
        if 0 < total == done:
            self._finished.add(task)
        amount = f"{done / 1e6:.0f} of {total / 1e6:.0f} MB" if total else ""
        now, last = time.monotonic(), self._printed_at.get(task)
        if total and sys.stderr.isatty():
            self._draw(task, done, total, amount)
        elif last is None or now - last >= _LINE_INTERVAL_S or task in self._finished:
            self._printed_at[task] = now
            tell(f"{task} ... {amount}".rstrip())

    def _draw(self, task: str, done: int, total: int, amount: str) -> None:
        if self._bars is None:
            self._bars = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.fields[amount]}"),
                TimeRemainingColumn(elapsed_when_finished=True),
                console=Console(stderr=True),
                redirect_stdout=sys.stdout.isatty(),
            )
            self._bars.start()
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(task, total=total, amount=amount)
        self._bars.update(self._tasks[task], completed=done, total=total, amount=amount)
        if self._bars.finished:
            self._stop_bars()

    def _stop_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
        self._bars, self._tasks = None, {}
