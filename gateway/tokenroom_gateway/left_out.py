"""Records what a request is answered without, for the X-Tokenroom-Left-Out header."""

import re

HEADER = "x-tokenroom-left-out"
IMAGES = "images"

_MOST_NAMES = 16
_NAME_CHARS = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_.:-]")


class LeftOut:
    def __init__(self, headers: dict[str, str] | None = None) -> None:
        """`headers` are the response's own, which this keeps current."""
        self.names: list[str] = []
        self.may_drop_images = False
        """Whether the request's images, if any, are all in tool results or earlier turns."""
        self._headers = {} if headers is None else headers

    def add(self, name: str) -> None:
        """Name one more thing. The name may be the client's own text."""
        is_full = len(self.names) >= _MOST_NAMES
        name = _UNSAFE.sub("_", name[:_NAME_CHARS]) or "_"
        if name not in self.names and "..." not in self.names[_MOST_NAMES:]:
            self.names.append("..." if is_full else name)
            self._headers[HEADER] = ", ".join(self.names)


def placeholder(thing: str) -> str:
    """Return the text that tells the model what it does not get, so that it does not guess."""
    return f"[{thing} left out: this model cannot read it]"
