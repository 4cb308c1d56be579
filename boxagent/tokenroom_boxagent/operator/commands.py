"""Takes the operator's commands from the room, runs them, and reports on their progress."""

import asyncio
import time
from collections import deque

import structlog

from tokenroom_boxagent.operator.controller import BoxController
from tokenroom_boxagent.operator.verifier import CommandVerifier
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.commands import (
    BoxDetail,
    Command,
    CommandResult,
    CommandType,
    Operation,
    Order,
    Receipt,
)
from tokenroom_protocol.errors import (
    BadRequestError,
    ModelError,
    OverloadedError,
    SetupError,
    TokenroomError,
)
from tokenroom_protocol.messages import OperatorCommand
from tokenroom_protocol.payloads import RawOutcome

log = structlog.get_logger()

_MOST_OPERATIONS = 64


class CommandRunner:
    def __init__(self, controller: BoxController, verifier: CommandVerifier) -> None:
        self._controller = controller
        self._verifier = verifier
        self._running: dict[str, Operation] = {}
        self._ended: deque[Operation] = deque(maxlen=_MOST_OPERATIONS)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def take(self, message: OperatorCommand, group: asyncio.TaskGroup) -> Receipt | TokenroomError:
        """Start a command, or refuse it. `detail` then shows how it goes on."""
        try:
            command = self._verifier.verify(message, time.time())
            if len(self._running) >= _MOST_OPERATIONS:
                raise OverloadedError("Too many commands are running on this box. Retry soon.")
            if command.order.logs:  # they go in the receipt, as any member can read `detail`
                return Receipt(logs=self._controller.logs(command.order.gpu))
        except TokenroomError as error:
            log.warning("command_refused", type=message.type.value, reason=error.message)
            return _for_the_wire(error)
        load = command.order if message.type is CommandType.LOAD else Order()
        self._running[command.nonce] = Operation(
            nonce=command.nonce, model=load.model, gpu=load.gpu, read_only=load.fit or load.inspect
        )
        group.create_task(self._run(command))
        return Receipt(nonce=command.nonce)

    async def detail(self) -> BoxDetail:
        # An operator asks for details before giving a command, perhaps with a key made just now.
        _, detail = await asyncio.gather(self._verifier.refresh_keys(), self._controller.detail())
        can_stop = self._controller.can_stop_load
        running = [
            operation.model_copy(update={"stoppable": can_stop(operation.model or "")})
            for operation in self._running.values()
        ]
        return detail.model_copy(update={"operations": [*self._ended, *running]})

    async def _run(self, command: Command) -> None:
        nonce = command.nonce

        def progress(task: str, done: int, total: int) -> None:
            if nonce in self._running:
                step = {"task": task, "done": done, "total": total}
                self._running[nonce] = self._running[nonce].model_copy(update=step)

        ending: CommandResult | TokenroomError
        try:
            ending = await self._controller.carry_out(command, progress)
        except TokenroomError as error:
            ending = _for_the_wire(error)
        except OSError as error:
            ending = BadRequestError(f"The box cannot use that file: {plain_reason(error)}.")
        except Exception:  # one command's bug must not take the other cards down
            log.exception("command_failed")
            ending = ModelError("The box agent failed; its log says where.")
        log.info("command_ended", type=command.type, said=ending.message)
        outcome = RawOutcome.of(ending).fields
        self._ended.append(self._running.pop(nonce).model_copy(update={"outcome": outcome}))


def _for_the_wire(error: TokenroomError) -> TokenroomError:
    """Return the error with a code that peers know. `setup` is never sent."""
    return BadRequestError(error.message) if isinstance(error, SetupError) else error
