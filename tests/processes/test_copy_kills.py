"""A copy between real processes survives `kill -9` of each of them."""

import hashlib
import signal

import pytest

from benchmarks import copying
from tests.support.waiting import until

SIZE = 200_000_000


@pytest.mark.slow
async def test_a_copy_ends_as_the_right_file_whoever_is_killed(tmp_path):
    sha256 = copying.write_model(tmp_path / "sender/models/m.gguf", SIZE)
    children, _ = copying.children_in(tmp_path, TOKENROOM_LIMIT_COPY_STALL_S="2")
    models = tmp_path / "receiver/models"

    def held():
        return sum(path.stat().st_size for path in models.rglob(".*.part"))

    async def start(name):
        children[name].start()
        await children[name].ready()
        if name == "receiver":
            children[name].process.send_signal(signal.SIGUSR2)

    try:
        for name in ("relay", "sender", "receiver"):
            await start(name)
        for number, name in enumerate(["receiver", "sender", "relay", "receiver"], 1):
            await until(lambda: held() > number * SIZE / 6, 90)  # noqa: B023 (awaited at once)
            children[name].stop()
            before = held()
            assert not list(models.rglob("*.gguf"))
            await start(name)
            assert held() >= before
        await until(lambda: "box_has_copied" in children["receiver"].output, 90)
    finally:
        for child in children.values():
            child.stop()
    (copy,) = models.rglob("*.gguf")
    assert (hashlib.sha256(copy.read_bytes()).hexdigest(), held()) == (sha256, 0)
