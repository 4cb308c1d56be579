"""The parts of a message: text, images, and what no box can read."""

import base64
import re
from dataclasses import dataclass

from tokenroom_gateway.json_fields import JsonField
from tokenroom_gateway.left_out import IMAGES, placeholder
from tokenroom_protocol.errors import BadRequestError

_TEXT_FILE = re.compile(
    r"data:(?:text/[\w.+-]+|application/(?:json|xml|yaml))(?:;[^,]{0,80})?;base64,"
)


@dataclass(frozen=True, slots=True)
class Image:
    url: str


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A part that is refused in the user's last turn, and replaced by a placeholder elsewhere."""

    name: str
    error: BadRequestError

    @property
    def placeholder(self) -> str:
        return placeholder("Image" if self.name == IMAGES else "Attachment")


Part = str | Image | Unreadable


def image_at(url: JsonField) -> Image | Unreadable:
    # An engine would fetch any other address, from inside the box's network.
    if url.text("").startswith("data:image/"):
        return Image(url.text())
    reason = "an image must be a data:image/... URL; boxes fetch no address"
    return Unreadable(IMAGES, url.invalid(reason))


def unknown_part(part: JsonField, things: str = "parts") -> Unreadable:
    return Unreadable(part["type"].text(), part.unsupported_type(things))


def file_part(part: JsonField, file: JsonField) -> Part:
    """Return one of OpenAI's inline files, if it is text or an image."""
    data = file["file_data"].text("")
    if data.startswith("data:image/"):
        return Image(data)
    if start := _TEXT_FILE.match(data):
        try:
            text = base64.b64decode(data[start.end() :]).decode(errors="replace")
        except ValueError:
            return Unreadable(part["type"].text(), file["file_data"].invalid("should be base64"))
        return f"{file['filename'].text('')}\n{text}".lstrip("\n")
    reason = "a file must be text or an image, in a data: URL; PDFs and file ids cannot be served"
    return Unreadable(part["type"].text(), part.invalid(reason))
