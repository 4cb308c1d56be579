"""Takes the operator's commands from the room, runs them, and reports on them."""

import asyncio
import time
from collections import deque

import structlog

from tokenroom_boxagent.operator.host import Host
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_boxagent.system.threads import Progress
from tokenroom_common.hosts import plain_reason
from tokenroom_protocol.commands import (
    BoxDetail,
    Command,
    FitOutcome,
    LogsReceipt,
    Operation,
    Order,
)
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


class CommandRunner:
    def __init__(self, host: Host, trust: CommandVerifier) -> None:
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
        if command.order.logs:  # in the receipt, because every member can read the details
            return self._logs(command.order)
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

    def _logs(self, order: Order) -> Payload:
        try:
            logs = self._host.managed.logs(order.gpu)
        except TokenroomError as error:
            return _refusal(error)
        return {"ok": True} | LogsReceipt(logs=logs).to_payload()

    async def _run(self, command: Command) -> None:
        nonce = command.nonce

        def progress(task: str, done: int, total: int) -> None:
            if nonce in self._running:
                step = {"task": task, "done": done, "total": total}
                self._running[nonce] = self._running[nonce].model_copy(update=step)

        try:
            outcome: Payload = {"ok": True} | await self._obey(command, progress)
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

    async def _obey(self, command: Command, progress: Progress) -> Payload:
        host, order, kind = self._host, command.order, Type(command.type)
        if kind is Type.UNLOAD_MODEL:
            return {"message": await host.unload(order, progress)}
        if kind is Type.REMOVE_MODEL:
            return {"message": await host.remove(order, progress)}
        if order.engine:
            return {"message": await host.managed.upgrader.change(order.engine, progress)}
        if order.fit:
            fits = await host.fit(order, progress)
            message = f"It fits {sum(bool(fit.fits) for fit in fits)} of {len(fits)} cards."
            return {"message": message} | FitOutcome(fits=fits).to_payload()
        return {"message": await host.load(order, progress)}


def _refusal(error: TokenroomError) -> Payload:
    return (BadRequestError(error.message) if isinstance(error, SetupError) else error).to_payload()
