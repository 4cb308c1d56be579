"""Real prose and code from Python's standard library, and pictures that cannot be compressed."""

import base64
import functools
import io
import itertools
import os
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from PIL import Image

_PROSE_SHARE = 0.15
# Tests and generated tables repeat themselves, which would flatter compression.
_NOT_WRITTEN_CODE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_NOT_WRITTEN_CODE |= {"pydoc_data"}


@functools.cache
def prose():
    """Return the language reference, with each paragraph once."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _code_files():
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = set(folders) - _NOT_WRITTEN_CODE
        files += [Path(folder, n) for n in names if n.endswith(".py") and "sysconfigdata" not in n]
    return random.Random(1).sample(sorted(files), len(files))


class Texts:
    """Hands out each passage once, so no cache has seen it. The code lasts for about 8 MB."""

    def __init__(self):
        self._prose = iter(prose())
        files = itertools.cycle(_code_files())
        self._code = itertools.chain.from_iterable(f.read_text("utf-8", "replace") for f in files)

    def question(self, size):
        """Return a user's message of this many characters: some prose while it lasts, and code."""
        words = "".join(itertools.islice(self._prose, int(size * _PROSE_SHARE)))
        code = "".join(itertools.islice(self._code, size - len(words)))
        return {"role": "user", "content": words + code}

    def conversation(self, size, turns=25):
        """Return an agent's conversation: long files from the user, and short replies between."""
        messages = []
        for _ in range(turns):
            reply = self.question(size // turns // 10) | {"role": "assistant"}
            messages += [reply, self.question(size // turns * 9 // 10)]
        return [messages[0] | {"role": "system"}, *messages[1:]]


def picture_part(size):
    """Return a message's part with a new PNG of noise. Like a photo's JPEG, it does not shrink."""
    side = int((size / 3) ** 0.5)
    image = Image.frombytes("RGB", (side, side), os.urandom(3 * side * side))
    image.save(file := io.BytesIO(), "png", compress_level=0)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def picture_question(size):
    parts = [{"type": "text", "text": "What does this show?"}, picture_part(size)]
    return {"role": "user", "content": parts}
