"""What commands print for people."""

import codecs
import json
import logging
import os
import sys

from tokenroom_protocol.text import printable

MESSAGES = logging.getLogger("tokenroom.messages")
"""Has a handler only while standard error must hold nothing but JSON."""


def command_name() -> str:
    """How the user calls us: from a checkout, `tokenroom` is not on their PATH."""
    return os.environ.get("TOKENROOM_COMMAND", "tokenroom")


def tell(text: str, level: int = logging.INFO) -> None:
    """For people, beside whatever standard output carries."""
    if MESSAGES.handlers:
        MESSAGES.log(level, "message", extra={"text": text})
    else:
        print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def read_input(most_bytes: int) -> str:
    data = sys.stdin.buffer.read(most_bytes) if sys.stdin else b""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", "replace")


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def print_json(value: object) -> None:
    """One line of ASCII, so that no name can drive a terminal."""
    print(json.dumps(value), flush=True)


def print_table(rows: list[list[str]]) -> None:
    print("\n".join(table_lines(rows)))


def table_lines(rows: list[list[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
