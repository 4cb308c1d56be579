"""Times loads on demand, on `tokenroom up` and on Ollama. Each may hold one model at a time."""

import asyncio
import time

from benchmarks.ollama import servers
from benchmarks.ollama.client import UnfairError, ask
from benchmarks.process_cluster import TOKENROOM
from tests.conftest import CACHE
from tests.support.peers import user
from tests.support.waiting import until

MODELS = ("a", "b")
CLIENTS, REQUESTS, TOKENS = 4, 40, 16
COLD_STARTS_PER_ROUND = 5
_SETTLE_S = 0.5


async def measure(folder, releases, rounds):
    """Return pairs of our seconds and Ollama's: for cold starts, and for alternating requests."""
    files = _write_models(folder / "models")
    ours_set = {
        "TOKENROOM_MODEL_DIR": str(CACHE / "models"),
        "TOKENROOM_LIMIT_MODELS_PER_CARD": "1",
    }
    ours_set["TOKENROOM_MODEL_PATHS"] = str(folder / "models")
    async with (
        servers.tokenroom(folder, {}, 1, releases, **ours_set) as ours,
        servers.ollama(folder, files, 1, OLLAMA_MAX_LOADED_MODELS="1") as theirs,
    ):
        for name, path in files.items():
            ours.child.run([*TOKENROOM, "library", "add", name, path], servers.START_S)
        for server in (ours, theirs):  # both then have the files in the page cache
            for name in MODELS:
                await ask(server.http, _question(0), 1, name)

        async def pair(work, number):
            order = [ours, theirs][:: -1 if number % 2 else 1]
            seconds = {server.name: await work(await _emptied(server), number) for server in order}
            return seconds[ours.name], seconds[theirs.name]

        cold = [await pair(_cold_start, n) for n in range(rounds * COLD_STARTS_PER_ROUND)]
        return cold, [await pair(_alternating, n) for n in range(rounds)]


def _write_models(folder):
    """Write the starter under two names inside, since Ollama gives equal files one runner."""
    folder.mkdir()
    weights, files = servers.starter_model().read_bytes(), {}
    for number, name in enumerate(MODELS):
        files[name] = folder / f"{name}.gguf"
        files[name].write_bytes(
            weights.replace(b"SmolLM2-135M", b"SmolLM%d-135M" % (number + 3), 1)
        )
    return files


def _question(number):
    return user(f"Write a long story about {number + 2} sailors.")


async def _emptied(server):
    for name in MODELS:
        (await server.http.post("/api/generate", json={"model": name, "keep_alive": 0})).release()
    await until(lambda: not server.engine_commands())
    await asyncio.sleep(_SETTLE_S)
    return server


async def _cold_start(server, number):
    return (await ask(server.http, _question(number), 1, MODELS[number % 2])).first_token_s


async def _alternating(server, number):
    async def client(first):
        for turn in range(first, first + REQUESTS // CLIENTS):
            question = _question(REQUESTS * number + CLIENTS * turn + first)
            answer = await ask(server.http, question, TOKENS, MODELS[turn % 2])
            if answer.tokens != TOKENS:
                raise UnfairError(f"{server.name} wrote {answer.tokens} tokens, not {TOKENS}")

    started_at = time.perf_counter()
    await asyncio.gather(*map(client, range(CLIENTS)))
    return time.perf_counter() - started_at
