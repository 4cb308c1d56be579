"""The line with which a machine enters a room."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, model_validator

from tokenroom_common import pasted_lines, setting_sources, storage
from tokenroom_common.settings import PublicKey, RelayUrl, RoomSettings, SingleLine

_KIND = pasted_lines.Kind("tokenroom", (1, 2), "an invitation", "`tokenroom invite`", 1)


class InvitationLine(BaseModel):
    """Version 1 has the shared token. Version 2 has a secret, to be traded for a member's token."""

    urls: Annotated[list[RelayUrl], Field(min_length=1)]
    token: SingleLine | None = None
    secret: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{16,64}$")] | None = None
    ask_only: bool | None = None
    """Only for the advice that `join` gives. The relay has the rights."""
    keys: list[PublicKey]
    operator: PublicKey | None = None
    """The operator's private key, which has the same form as a public one."""

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if (self.token is None) == (self.secret is None):
            raise ValueError("should have a token or a secret")
        return self

    @classmethod
    def parse(cls, pasted: str) -> Self:
        return pasted_lines.parse(pasted, _KIND, cls)

    @property
    def text(self) -> str:
        return pasted_lines.write(_KIND, 2 if self.secret else 1, self)


def urls_for_others(settings: RoomSettings) -> list[str]:
    """Return the relay's addresses as another machine needs them, without any token."""
    urls = [url.replace(f"?{urlsplit(url).query}", "") for url in settings.relay_urls]
    try:
        hosted = setting_sources.read_room(settings.home)
    except storage.DamagedFileError:  # loading the settings reports it
        return urls
    return (hosted.get("rvs_url") == urls and hosted.get("public_urls")) or urls
