"""Checks that a command is signed by the operator, is meant for this box, and is not a replay."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from tokenroom_boxagent.system.threads import CachedRead
from tokenroom_protocol import json_text
from tokenroom_protocol.commands import Command, SignedCommand
from tokenroom_protocol.errors import BadRequestError, ForbiddenError, OverloadedError, SetupError
from tokenroom_protocol.library import SignedLibrary
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.messages import OperatorCommand

_MOST_NONCES = 4096
_NOT_READ_YET = "The box is waiting for its disk, to read the operator's key. Retry soon."


class CommandVerifier:
    def __init__(
        self, address: str, keys: Callable[[], list[str]], limits: Limits, *, trust_room: bool
    ) -> None:
        self._address = address
        self._keys = CachedRead[list[str] | str](partial(_keys_or_fault, keys), _NOT_READ_YET)
        self._heartbeat_s = limits.heartbeat_s
        self._trust_room = trust_room
        self._window_s = limits.command_age_s
        self._nonces: dict[str, float] = {}
        self._latest_now = 0.0

    async def refresh_keys(self) -> None:
        """Read the keys again, so that `verify` never has to wait for the disk."""
        if not self._trust_room:
            await self._keys.read()

    async def follow_keys(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Watch for a key that is made, replaced or deleted, until cancelled."""
        while True:
            known = self._keys.latest
            await asyncio.sleep(self._heartbeat_s)
            await self.refresh_keys()
            if self._keys.latest != known:
                await on_change()

    def verify(self, message: OperatorCommand, now: float) -> Command:
        """Return the command, or raise why it is refused. `now` is the wall clock."""
        try:
            signed = message.signed.read(SignedCommand)
        except BadRequestError:
            signed = SignedCommand(command="")
        self.check_signature(signed)
        try:
            fields = json_text.parse(message.signed.read(SignedCommand).command.encode())
        except ValueError:
            raise BadRequestError("`command` should be JSON text.", {"param": "command"}) from None
        command = Command.from_payload(fields)
        if command.type != message.type or command.box != self._address:
            raise ForbiddenError("The command was made for another box, run or purpose.")
        # A clock that is set back must not make a forgotten nonce good again.
        self._latest_now = max(self._latest_now, now)
        sent_at, oldest = command.time / 1000, self._latest_now - self._window_s
        if not oldest <= sent_at <= now + self._window_s:
            raise ForbiddenError(
                f"The command's time is {abs(now - sent_at):.0f} s off the box's (limit "
                f"command_age_s: {self._window_s:g}). Set both clocks, and restart the box."
            )
        self._nonces = {nonce: at for nonce, at in self._nonces.items() if at >= oldest}
        if command.nonce in self._nonces:
            raise ForbiddenError("The command was replayed.")
        if len(self._nonces) >= _MOST_NONCES:
            raise OverloadedError("Too many commands in a few minutes. Retry soon.")
        self._nonces[command.nonce] = sent_at
        return command

    def check_signature(self, signed: SignedCommand | SignedLibrary) -> None:
        """Raise unless the operator has signed this, or the box trusts the whole room."""
        if self._trust_room:
            return
        from tokenroom_common import signing

        what = "command" if isinstance(signed, SignedCommand) else "library"
        if isinstance(keys := self._keys.latest, str):
            raise SetupError(keys)
        if not keys:
            raise ForbiddenError(
                "This box has no operator's key. Set it up with `tokenroom invite` and `join`, "
                "or start it with --trust-room."
            )
        if not signed.signature:
            raise ForbiddenError(
                f"The {what} is not signed. Run it on the operator's machine, "
                "or join this one with `tokenroom invite --operator`."
            )
        if not any(signing.is_signed_by(k, signed.signature, signed.signed_bytes) for k in keys):
            raise ForbiddenError(f"The {what} was altered, or signed by another operator.")


def _keys_or_fault(read: Callable[[], list[str]]) -> list[str] | str:
    try:
        return read()
    except SetupError as error:
        return error.message
