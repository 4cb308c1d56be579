"""Parses streams of server-sent events, by the WHATWG standard, and streams of lines."""

import codecs

from tokenroom_protocol.errors import ModelError


class LineSplitter:
    """Splits bytes into lines at CR, LF or CRLF, wherever the network cut them."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._rest = bytearray()
        self._after_cr = False
        self._at_start = True

    @property
    def is_between_lines(self) -> bool:
        return not (self._rest or self._after_cr)

    def note_skipped_lines(self) -> None:
        """Note that whole lines of the stream were read elsewhere."""
        self._at_start = False

    def feed(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        skip_lf, self._after_cr = self._after_cr, data.endswith(b"\r")
        data = data.removeprefix(b"\n") if skip_lf else data
        *lines, rest = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0], self._rest = bytes(self._rest) + lines[0], bytearray()
            if self._at_start:
                lines[0], self._at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        self._rest += rest
        _check_size(len(self._rest), self._most_bytes)
        return lines


class EventParser:
    """Takes a stream's bytes as they come, and returns the `data` of each complete event."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._lines = LineSplitter(most_bytes)
        self._data = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        is_between_events = not self._data and self._lines.is_between_lines
        if is_between_events and len(data) <= self._most_bytes and (events := _plain_events(data)):
            self._lines.note_skipped_lines()
            return events
        events = []
        for line in self._lines.feed(data):
            name, _, value = line.partition(b":")
            if not line and self._data:
                events.append(bytes(self._data[:-1]))
                self._data.clear()
            elif name == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
                _check_size(len(self._data), self._most_bytes)
        return events


def _plain_events(data: bytes) -> list[bytes]:
    """Return the events if all are whole and one `data: ` line each, as in nearly every read."""
    if not data.startswith(b"data: ") or not data.endswith(b"\n\n") or b"\r" in data:
        return []
    events = data[6:-2].split(b"\n\ndata: ")
    return events if data.count(b"\n") == 2 * len(events) else []


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ModelError(f"The engine sent too long an event (limit frame_bytes: {most_bytes}).")
