"""Takes the operator's commands from the room, runs them, and reports on them."""

import asyncio
import time
from collections import deque

import structlog

from tokenroom.hosts import plain_reason
from tokenroom_boxagent.host import Host
from tokenroom_boxagent.trust import Trust
from tokenroom_protocol.commands import BoxDetail, Command, Operation, Order
from tokenroom_protocol.errors import (
    BadRequestError,
    ModelError,
    OverloadedError,
    SetupError,
    TokenroomError,
)
from tokenroom_protocol.frames import Frame, Payload, Type

log = structlog.get_logger()

_MOST_OPERATIONS = 64


class Control:
    def __init__(self, host: Host, trust: Trust) -> None:
        self._host = host
        self._trust = trust
        self._running: dict[str, Operation] = {}
        self._ended: deque[Operation] = deque(maxlen=_MOST_OPERATIONS)

    def take(self, frame: Frame, group: asyncio.TaskGroup) -> Payload:
        """The receipt. How the command goes on is told in the box's details."""
        try:
            command = self._trust.admit(frame, time.time())
            if len(self._running) >= _MOST_OPERATIONS:
                raise OverloadedError("Too many commands are running on this box. Retry soon.")
        except TokenroomError as error:
            log.warning("command_refused", type=frame.type.value, reason=error.message)
            return _refusal(error)
        load = command.order if frame.type is Type.PROVISION_MODEL else Order()
        self._running[command.nonce] = Operation(
            nonce=command.nonce, model=load.model, gpu=load.gpu
        )
        group.create_task(self._run(command))
        return {"ok": True, "nonce": command.nonce}

    async def detail(self) -> BoxDetail:
        # An operator asks for details before giving a command, perhaps with a key made just now.
        _, detail = await asyncio.gather(self._trust.refresh_keys(), self._host.detail())
        return detail.model_copy(update={"operations": [*self._ended, *self._running.values()]})

    async def _run(self, command: Command) -> None:
        nonce, host = command.nonce, self._host

        def progress(task: str, done: int, total: int) -> None:
            if nonce in self._running:
                step = {"task": task, "done": done, "total": total}
                self._running[nonce] = self._running[nonce].model_copy(update=step)

        work = {
            Type.PROVISION_MODEL: host.load,
            Type.UNLOAD_MODEL: host.unload,
            Type.REMOVE_MODEL: host.remove,
        }[Type(command.type)]
        try:
            outcome: Payload = {"ok": True, "message": await work(command.order, progress)}
        except TokenroomError as error:
            outcome = _refusal(error)
        except OSError as error:
            outcome = _refusal(SetupError(f"The box cannot use that file: {plain_reason(error)}."))
        except Exception:  # one command's bug must not take the other cards down
            log.exception("command_failed")
            outcome = _refusal(ModelError("The box agent failed; its log says where."))
        log.info(
            "command_ended", type=command.type, said=outcome.get("message") or outcome["error"]
        )
        self._ended.append(self._running.pop(nonce).model_copy(update={"outcome": outcome}))


def _refusal(error: TokenroomError) -> Payload:
    return (BadRequestError(error.message) if isinstance(error, SetupError) else error).to_payload()
