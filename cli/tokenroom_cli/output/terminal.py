"""Prints messages, tables and JSON, and reads standard input."""

import getpass
import json
import logging
import os
import sys
from collections.abc import Iterable

import webencodings

from tokenroom_protocol.text import printable

MESSAGES = logging.getLogger("tokenroom.messages")
"""Takes the messages of `tell` when the log is JSON. Otherwise it has no handler."""


def command_name() -> str:
    """Return what the user types to run us. In a checkout, that is not `tokenroom`."""
    return os.environ.get("TOKENROOM_COMMAND", "tokenroom")


def tell(text: str, level: int = logging.INFO) -> None:
    """Print a message for the user on standard error."""
    if MESSAGES.handlers:
        MESSAGES.log(level, "message", extra={"text": text})
    else:
        print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def read_input(max_bytes: int) -> str:
    data = sys.stdin.buffer.read(max_bytes) if sys.stdin else b""
    return str(webencodings.decode(data, "utf-8")[0])


def read_secret(prompt: str) -> str:
    """Read a pasted line without showing it, or else what a pipe gives."""
    return getpass.getpass(prompt) if at_terminal() else read_input(64 * 1024)


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def print_json(value: object) -> None:
    """Print one line of JSON. It is ASCII, so no name in it can control the terminal."""
    print(json.dumps(value), flush=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print text from other machines, without its control characters."""
    for line in lines:
        print(printable(line))


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print_lines(table_lines(header, rows))


def table_lines(header: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Return a table as lines with aligned columns. None is shown as a dash."""
    table = [header, *([printable("-" if c is None else str(c)) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
