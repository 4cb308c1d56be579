"""However a client spells a picture's URL, the engine gets plain base64."""

import base64
import io
import random
from urllib.parse import quote

import pytest
from PIL import Image

from tokenroom_boxagent.serving.picture_formats import convert


def png(tail):
    """Return a PNG whose base64 has `+` and `/`. Bytes after its end decide the padding."""
    Image.frombytes("L", (20, 20), random.Random(0).randbytes(400)).save(
        file := io.BytesIO(), "png"
    )
    return file.getvalue() + bytes(tail)


@pytest.mark.parametrize("tail", range(3))
@pytest.mark.parametrize(
    "spell",
    [
        lambda text: text,
        lambda text: text.rstrip("="),
        lambda text: text + "====",
        lambda text: text.replace("+", "-").replace("/", "_"),
        lambda text: f"{text[:76]}\n{text[76:]}",
        lambda text: quote(text, safe=""),
    ],
)
def test_base64_is_passed_on_in_its_usual_form(spell, tail):
    text = base64.b64encode(png(tail)).decode()
    url = f"data:image/jpeg;base64,{spell(text)}"
    assert convert(url, 1000) == (400, f"data:image/png;base64,{text}")
