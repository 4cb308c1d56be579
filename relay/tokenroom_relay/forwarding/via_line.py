"""The line that a forwarder prints. With it, a hub finds the forwarder and may attach to it."""

from typing import Annotated, Self

from pydantic import BaseModel, Field

from tokenroom_common import pasted_lines
from tokenroom_common.settings import HostToDial

SECRET_PATTERN = "[A-Za-z0-9_-]{16,64}"
_KIND = pasted_lines.Kind("tokenroom-via", (1,), "a forwarder's line", "`tokenroom forward`")


class ViaLine(BaseModel, frozen=True):
    hosts: Annotated[list[HostToDial], Field(min_length=1)]
    port: Annotated[int, Field(gt=0, le=65535)]
    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    """Of the forwarder's own certificate, which protects only the secret."""
    secret: Annotated[str, Field(pattern=f"^{SECRET_PATTERN}$", repr=False)]

    @classmethod
    def parse(cls, pasted: str) -> Self:
        return pasted_lines.parse(pasted, _KIND, cls)

    @property
    def text(self) -> str:
        return pasted_lines.write(_KIND, 1, self)
