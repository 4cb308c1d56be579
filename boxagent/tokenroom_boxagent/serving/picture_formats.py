"""Decodes one picture with Pillow, and writes it as a PNG or JPEG if it is in another format."""

import base64
import binascii
import contextlib
import io
import struct
import urllib.parse
import zlib

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

# Not all that Pillow knows: some of its readers run other programs, or unpack as they open.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MOST_PIXELS_AS_PNG = 4_000_000  # a larger photo would take seconds, and tens of megabytes
_STEP = 1 << 14


class UnreadableError(ValueError):
    """Pillow cannot decode the picture."""


class TooLargeError(ValueError):
    """The picture would take too much memory, here or in the engine."""


def convert(url: str, most_pixels: int) -> tuple[int, str]:
    """Return the pixels in a `data:` URL's picture, and a URL of it that every engine reads.

    The message of a ValueError completes a sentence that starts "The picture".
    """
    data, encoded = _decode(url)
    too_large = f"unpacks to more than {most_pixels} pixels (limit image_pixels). Scale it down."
    try:
        if _webp_pixels(data) > most_pixels:
            raise TooLargeError(too_large)
        Image.init()
        with Image.open(
            io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN]
        ) as image:
            if (pixels := image.width * image.height) > most_pixels:
                raise TooLargeError(too_large)
            kind, readable = _readable(image, data)
    except TooLargeError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLargeError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableError(
            "is damaged or in an unknown format. Send a PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF."
        ) from None
    except MemoryError:
        raise TooLargeError("is too large for this box's memory. Scale it down.") from None
    except Exception as error:  # Pillow's readers raise all kinds for a damaged file
        raise UnreadableError(f"is damaged ({error}). Send the whole file again.") from None
    if readable is not data or encoded is None:
        encoded = base64.b64encode(readable).decode()
    return pixels, f"data:image/{kind};base64,{encoded}"


def _decode(url: str) -> tuple[bytes, str | None]:
    """Return the file in a URL, and the URL's base64 if that is in the form that engines read."""
    header, _, text = url.partition(",")
    if "base64" not in header.lower():
        return urllib.parse.unquote_to_bytes(text), None
    with contextlib.suppress(ValueError):
        data = binascii.a2b_base64(text, strict_mode=True)
        return data, text if len(text) == (len(data) + 2) // 3 * 4 else None  # no spare padding
    try:
        return base64.urlsafe_b64decode(urllib.parse.unquote_to_bytes(text) + b"=="), None
    except ValueError:
        raise ValueError("is not valid base64. Send the whole file again.") from None


def _readable(image: Image.Image, data: bytes) -> tuple[str, bytes]:
    is_jpeg = image.format in ("JPEG", "MPO")
    if image.format == "PNG":
        _check_png_size(data, image.width, image.height)
    is_upright = image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9)
    if is_upright and (image.format == "PNG" or (is_jpeg and image.mode in ("RGB", "L"))):
        image.draft(None, (1, 1))  # a JPEG shows its damage at an eighth of its size too
        image.load()
        return ("jpeg" if is_jpeg else "png"), data
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:  # engines would show the hidden colour, which is often black
        clear = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    elif image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    elif image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    kind = "jpeg" if is_jpeg or image.width * image.height > _MOST_PIXELS_AS_PNG else "png"
    image.save(output := io.BytesIO(), kind, quality=92, compress_level=1)
    return kind, output.getvalue()


def _webp_pixels(data: bytes) -> int:
    """Read a WebP's size from its header, because opening it already reserves the memory."""
    if data[:4] != b"RIFF" or len(data) < 30:
        return 0
    if data[8:16] == b"WEBPVP8X":
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    elif data[8:16] == b"WEBPVP8L":
        bits = int.from_bytes(data[21:25], "little")
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif data[8:16] == b"WEBPVP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    else:
        return 0
    return width * height


def _check_png_size(data: bytes, width: int, height: int) -> None:
    """Refuse more data than the pixels need. Pillow ignores it, but llama-server unpacks it all."""
    left, position, inflater = (8 * width + 8) * (height + 8), 8, zlib.decompressobj()
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        start, end = position + 8, min(position + 8 + size, len(data))
        for at in range(start, end, _STEP) if kind == b"IDAT" and not inflater.eof else ():
            left -= len(inflater.decompress(data[at : min(at + _STEP, end)]))
            if left < 0:
                raise TooLargeError("unpacks to more than its size says. Save it again.")
        position = end + 4
    if not inflater.eof:
        raise OSError("it is cut off")
