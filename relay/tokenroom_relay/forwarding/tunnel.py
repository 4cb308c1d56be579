"""The hub's end of a forwarder: stays attached, and picks up each member that arrives there."""

import asyncio
import contextlib
import ipaddress
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from tokenroom_common.backoff import Backoff
from tokenroom_common.hostnames import host_and_port
from tokenroom_common.os_errors import plain_reason
from tokenroom_common.pinning import WrongCertificateError, pinned_context
from tokenroom_protocol.errors import ForbiddenError, SetupError, TokenroomError, UnreachableError
from tokenroom_protocol.limits import Limits
from tokenroom_relay.forwarding import control
from tokenroom_relay.forwarding.control import Control, Word
from tokenroom_relay.forwarding.via_line import ViaLine

log = structlog.get_logger()

_NEW_LINE = "Get the line that `tokenroom forward` prints, and give it to `tokenroom via`."

Accept = Callable[[socket.socket, str], Awaitable[None]]
"""Takes over a member's connection, given with the member's IP address."""


class Tunnel:
    def __init__(self, line: ViaLine, accept: Accept, limits: Limits) -> None:
        self._line, self._accept, self._limits = line, accept, limits
        self._pick_ups: set[asyncio.Task[None]] = set()
        self.tried = asyncio.Event()
        """Set once the first try to attach has ended, either way."""

    async def run(self) -> None:
        """Stay attached until cancelled. The room at home works on without the forwarder."""
        backoff, last_reason = Backoff(first_s=0.1, longest_s=2, healthy_s=5), ""
        try:
            while True:
                started_at = time.monotonic()
                try:
                    forwarder = await self._attach()
                    last_reason = ""
                    await self._serve(forwarder)
                except TokenroomError as error:
                    if error.message != last_reason:
                        log.warning("forwarder_unreachable", reason=error.message)
                    last_reason = error.message
                self.tried.set()
                await asyncio.sleep(backoff.next_delay(time.monotonic() - started_at))
        finally:
            for task in self._pick_ups:
                task.cancel()

    async def _attach(self) -> Control:
        forwarder, answer = await _greet(self._line, Word.ATTACH, self._limits)
        if answer == Word.TAKEN:
            forwarder.close()
            raise ForbiddenError("Another hub is attached. A forwarder serves one; stop the other.")
        log.info("forwarder_attached", address=host_and_port(*forwarder.peer_address))
        self.tried.set()
        return forwarder

    async def _serve(self, forwarder: Control) -> None:
        try:
            while True:
                match await forwarder.receive(self._limits.link_silence_s):
                    case [Word.PING]:
                        forwarder.send(Word.PONG)
                    case [Word.OPEN, ticket, host]:
                        # Twice the forwarder's limit, since it may just have closed some.
                        if len(self._pick_ups) < 2 * self._limits.forward_connections:
                            pick_up = self._pick_up(forwarder.peer_address, ticket, host)
                            self._pick_ups.add(task := asyncio.create_task(pick_up))
                            task.add_done_callback(self._pick_ups.discard)
        except OSError as error:
            raise UnreachableError(f"Lost the forwarder: {plain_reason(error)}.") from None
        finally:
            forwarder.close()

    async def _pick_up(self, forwarder: tuple[str, int], ticket: str, host: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the member tries again
            greeting, address = control.PICK_UP + bytes.fromhex(ticket), ipaddress.ip_address(host)
            async with asyncio.timeout(self._limits.list_timeout_s):
                connection = await _connect(forwarder, greeting)
            await self._accept(connection, str(address))


async def has_hub(line: ViaLine, limits: Limits) -> bool:
    """Return whether a hub is attached. Raise if the forwarder is unreachable or refuses us."""
    forwarder, answer = await _greet(line, Word.CHECK, limits)
    forwarder.close()
    return answer == Word.TAKEN


async def _greet(line: ViaLine, word: Word, limits: Limits) -> tuple[Control, str]:
    """Show the secret at the first of the forwarder's addresses that works. Return its answer."""
    faults: list[TokenroomError] = []
    for host in line.hosts:
        where = f"forwarder at {host_and_port(host, line.port)}"
        try:
            forwarder, answer = await _ask(host, line, word, limits)
        except WrongCertificateError:
            faults.append(SetupError(f"The {where} has another certificate. {_NEW_LINE}"))
        except ssl.SSLError:
            faults.append(UnreachableError(f"No {where} answers, but another program does."))
        except OSError as error:
            fix = "Check that `tokenroom forward` runs there, and that its port is open."
            faults.append(
                UnreachableError(f"Cannot reach the {where}: {plain_reason(error)}. {fix}")
            )
        else:
            if answer in (Word.OK, Word.TAKEN):
                return forwarder, answer
            forwarder.close()
            raise ForbiddenError(f"The {where} refuses this line. {_NEW_LINE}")
    raise next((fault for fault in faults if isinstance(fault, SetupError)), faults[0])


async def _ask(host: str, line: ViaLine, word: Word, limits: Limits) -> tuple[Control, str]:
    loop, tls = asyncio.get_running_loop(), pinned_context(line.fingerprint)
    async with asyncio.timeout(limits.list_timeout_s):
        connection = await _connect((host, line.port), control.CONTROL)
        connect = partial(loop.create_connection, sock=connection, ssl=tls, server_hostname="")
        forwarder = await Control.open(connect)
    try:
        forwarder.send(word, line.secret)
        return forwarder, " ".join(await forwarder.receive(limits.list_timeout_s))
    except BaseException:
        forwarder.close()
        raise


async def _connect(address: tuple[str, int], greeting: bytes) -> socket.socket:
    """Return a socket that has sent `greeting` and read nothing, so that TLS can take it over."""
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, *address)
    try:
        connection: socket.socket = transport.get_extra_info("socket").dup()
    finally:
        transport.close()
    try:
        control.tune(connection)
        connection.send(greeting)  # a new socket has room for these few bytes
    except OSError:
        connection.close()
        raise
    return connection
