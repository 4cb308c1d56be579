"""Pictures reach an engine as PNG or JPEG, and harmful ones never do."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from tests.support.asked import Asked, refusal
from tests.support.engine import text_of
from tests.support.peers import user
from tokenroom import BadRequestError

SEES = {"chat_template_caps": {"supports_tools": True}, "modalities": {"vision": True}}


def picture(kind, size=(40, 20), mode="RGB", colour="red", **options):
    Image.new(mode, size, colour).save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


def url_of(data, declared="image/png"):
    return f"data:{declared};base64,{base64.b64encode(data).decode()}"


def showing(*urls):
    return user([{"type": "image_url", "image_url": url} for url in urls])


async def received(asked, url):
    (part,) = (await asked.sent(showing(url)))["messages"][0]["content"]
    return part["image_url"]["url"]


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def png(width, height, megabytes):
    """A PNG that claims this size, and whose data unpacks to so many MiB of zeros."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    packer = zlib.compressobj(9)
    first, later = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    data = chunk(b"IDAT", first + later * (megabytes - 1))
    return b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")


def patched(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


async def test_other_formats_are_converted_and_the_two_common_ones_pass_as_they_are(cluster):
    asked = await Asked.on(cluster, props=SEES)
    for kind in ("WEBP", "GIF", "BMP", "TIFF"):
        url = await received(asked, url_of(picture(kind), f"image/{kind.lower()}"))
        image = opened(url)
        assert (url[:15], image.format, image.size) == ("data:image/png;", "PNG", (40, 20))
        assert image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=4)
    for kind in ("png", "jpeg"):
        right = url_of(picture(kind), f"image/{kind}")
        for declared in (f"image/{kind}", "image/webp", "application/octet-stream"):
            assert await received(asked, url_of(picture(kind), declared)) == right


async def test_a_photo_is_turned_upright_and_clear_parts_become_white(cluster):
    asked = await Asked.on(cluster, props=SEES)
    (exif := Image.Exif())[0x0112] = 6
    assert opened(await received(asked, url_of(picture("JPEG", exif=exif)))).size == (20, 40)
    clear = picture("WEBP", mode="RGBA", colour=(0, 0, 0, 0), lossless=True)
    assert opened(await received(asked, url_of(clear))).getpixel((0, 0)) == (255, 255, 255)


async def test_damaged_and_oversized_pictures_never_reach_the_engine(cluster):
    cluster.limit(image_pixels=10_000)
    asked = await Asked.on(cluster, props=SEES)
    for urls, words in [
        ([url_of(picture("PNG")[:-30])], "message 1 is damaged"),
        ([url_of(picture("JPEG", (100, 100))[:-60])], "damaged"),
        ([url_of(picture("WEBP")[:-9])], "damaged"),
        ([url_of(b"<svg/>")], "unknown format"),
        (["data:image/png;base64,AAAAA"], "not valid base64"),
        ([url_of(picture("PNG", (101, 100)))], "limit image_pixels"),
        ([url_of(picture("PNG", (100, 100)))] * 5, "together .*limit image_pixels"),
    ]:
        with pytest.raises(BadRequestError, match=words):
            await asked.chat(showing(*urls))
    assert asked.engine.requests == []


async def test_an_engine_of_unknown_abilities_judges_an_unknown_format_itself(cluster):
    asked = await Asked.on(cluster, "vllm")
    url = url_of(b"\0\0\0\x18ftypheic", "image/heic")
    assert await received(asked, url) == url
    asked.engine.scripts = {text_of(asked.engine.requests[0]): refusal("cannot identify image")}
    with pytest.raises(BadRequestError, match="cannot read a picture"):
        await asked.chat(showing(url))


CAPPED = """
import resource, sys
from tokenroom_boxagent.serving.picture_formats import convert
resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
for url in sys.stdin:
    try:
        print(convert(url.strip(), 64_000_000)[0])
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_pictures_that_unpack_to_gigabytes_are_refused_under_a_memory_cap():
    jpeg, huge = picture("JPEG"), struct.pack("<HH", 16_000, 16_000)
    bombs = [
        png(30_000, 30_000, 2600),
        patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">HH", 60_000, 60_000)),
        patched(picture("WEBP"), 26, huge),
        patched(picture("WEBP", lossless=True), 21, b"\xff\xff\xff\x0f") + bytes(8),
        patched(picture("GIF"), 6, huge),
        patched(picture("BMP"), 18, struct.pack("<II", 40_000, 40_000)),
    ]
    urls = "\n".join(map(url_of, [*bombs, png(8, 8, 2600), picture("WEBP")]))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], input=urls, capture_output=True, text=True
    )
    *refused, understated, harmless = done.stdout.splitlines()
    assert ["limit image_pixels" in line for line in refused] == [True] * len(bombs)
    assert "unpacks to more than its size says" in understated
    assert harmless == "800"
