"""Runs the operator's slow work in the background, so that no HTTP request has to wait for it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import structlog

from tokenroom_gateway.json_fields import Json
from tokenroom_protocol.commands import Operation
from tokenroom_protocol.errors import BadRequestError, OverloadedError, TokenroomError

log = structlog.get_logger()

MOST_RUNNING = 16
_MOST_KEPT = 64

OnProgress = Callable[[Operation], None]
TaskWork = Callable[[OnProgress], Awaitable[Json]]


@dataclass
class Task:
    action: str
    model: str
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    result: Json | None = None
    error: str | None = None
    _operations: dict[str, Operation] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.result is None and self.error is None

    def note(self, operation: Operation) -> None:
        self._operations[operation.nonce] = operation

    def describe(self) -> Json:
        """Return it as JSON. Its progress is that of the box with the most left to do."""
        running = (op for op in self._operations.values() if op.outcome is None)
        step = max(running, key=lambda op: op.total - op.done, default=Operation(nonce=""))
        about = {"id": self.id, "model": self.model, "result": self.result, "error": self.error}
        return about | {"task": step.task, "done": step.done, "total": step.total}


class Tasks:
    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}
        self._new = asyncio.Queue[tuple[Task, TaskWork]](MOST_RUNNING)

    async def run(self) -> None:
        """Run the tasks until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(_carry_out(*await self._new.get()))

    def start(self, action: str, model: str, work: TaskWork) -> Task:
        ended = [task for task in self._tasks.values() if not task.is_running]
        if len(self._tasks) - len(ended) >= MOST_RUNNING:
            raise OverloadedError(
                f"This gateway is busy with {MOST_RUNNING} previews and changes. Let one end first."
            )
        for old in ended[:-_MOST_KEPT]:
            del self._tasks[old.id]
        task = Task(action, model)
        self._tasks[task.id] = task
        self._new.put_nowait((task, work))
        return task

    def get(self, task_id: str) -> Task:
        if task := self._tasks.get(task_id):
            return task
        raise BadRequestError(
            "The gateway no longer knows how that ended. See what the page shows, and try again."
        )

    def additions(self) -> list[Task]:
        """Return the models that are being added, and the latest addition if it failed."""
        adds = [task for task in self._tasks.values() if task.action == "add"]
        return [task for task in adds if task.is_running or (task.error and task is adds[-1])]


async def _carry_out(task: Task, work: TaskWork) -> None:
    try:
        task.result = await work(task.note)
    except TokenroomError as error:
        task.error = error.message
    except Exception:  # one task's bug must not end the gateway
        log.exception("console_task_failed", action=task.action)
        task.error = "The gateway failed; its log says where."
