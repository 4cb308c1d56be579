"""What the tool loop needs to know of a tool server, without importing the MCP SDK."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

from tokenroom_protocol.work.chat import Function


@dataclass(frozen=True)
class ToolOutput:
    """What a tool returned, or why it did not."""

    text: str
    images: tuple[str, ...] = ()
    """As `data:` URLs."""
    is_error: bool = False

    @classmethod
    def error(cls, text: str) -> Self:
        return cls(f"Error: {text}", is_error=True)


def cut(text: str, most: int) -> str:
    """Cut a tool's text to `most` characters, and tell the model that the rest is missing."""
    return text if len(text) <= most else f"{text[:most]}\n[The rest is cut off: it is too long.]"


class ToolServer(Protocol):
    functions: dict[str, Function]
    """The allowed tools as the server last described them. Empty until it has answered once."""
    problem: str
    """Why it is down, or which tools it lacks. It quotes nothing that the server wrote."""

    async def run(self) -> None:
        """Keep the server running and connected, until cancelled."""

    async def wait_for_first_try(self) -> None: ...

    async def try_again(self) -> None:
        """If the server is down, try to start or reach it now, and wait for the outcome."""

    async def call(self, tool: str, arguments: dict[str, Any]) -> ToolOutput:
        """Call a tool at most once. A failure is an output too."""
