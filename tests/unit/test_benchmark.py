"""The benchmarks notice a wrong answer, unequal work and a missed target."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from benchmarks.compare import latency
from benchmarks.compare import report as compare_report
from benchmarks.compare.client import CheckingClient, WrongAnswerError
from benchmarks.compare.scripted_card import Card, Spec, answer_to
from benchmarks.ollama import report
from benchmarks.ollama.client import Answer, UnfairError
from benchmarks.ollama.workloads import READING, REWRITING, WRITING, Sample, check
from tests.support.peers import user

WORD = answer_to(user("hi"), 3)[1].encode()


@pytest.mark.parametrize(
    ("stream", "lost"),
    [(True, b""), (False, b""), (True, WORD), (False, WORD), (True, b"[DONE]"), (True, b"stop")],
)
async def test_an_answer_must_be_whole(stream, lost):
    async def lossy_proxy(request):
        answer = await direct.post("/v1/chat/completions", data=await request.read())
        return web.Response(body=(await answer.read()).replace(lost, b""))

    proxy = web.Application()
    proxy.router.add_post("/v1/chat/completions", lossy_proxy)
    async with (
        Client(Server(Card(Spec()).app())) as direct,
        Server(proxy) as server,
        CheckingClient(server.make_url("/"), "key") as caller,
    ):
        with pytest.raises(WrongAnswerError) if lost else contextlib.nullcontext():
            assert WORD.decode() in (await caller.ask(user("hi"), 3, stream)).text


@pytest.mark.parametrize(("turn_s", "requests"), [(0, 1), (4, 4)])
async def test_latency_is_measured_in_turns_of_changing_order(monkeypatch, turn_s, requests):
    asked = []

    def subject(name, seconds):
        async def ask(*_):
            asked.append(name)
            return SimpleNamespace(seconds=seconds)

        return SimpleNamespace(client=SimpleNamespace(ask=ask))

    monkeypatch.setattr(latency, "time", SimpleNamespace(monotonic=lambda: len(asked)))
    subjects = dict(zip(latency.SUBJECTS, map(subject, "abc", (1, 11, 3)), strict=True))
    added = await latency.alternate(subjects, 150 * requests, turn_s)
    assert added == {"LiteLLM": 10_000, "tokenroom": 2000}
    turns = asked[::requests]
    assert asked == [name for name in turns for _ in range(requests)]
    rounds = {tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)}
    assert rounds == set(itertools.permutations("abc"))


def test_added_latency_is_judged_by_the_median_run_in_turns():
    runs = {
        ms: {
            latency.IN_TURNS: {"LiteLLM": 100, "tokenroom": ms},
            latency.BY_REQUEST: {"LiteLLM": 200, "tokenroom": ms},
        }
        for ms in (8, 33, 21, 22, 10)
    }
    text = compare_report.as_text({"latency": runs})
    assert "| tokenroom / LiteLLM | 0.210 | 0.080 to 0.330 | 0.105 | 0.040 to 0.165 |" in text
    assert "| Added latency: tokenroom / LiteLLM | 0.210 | 0.2 | **missed** |" in text


PROSE = " ".join(f"word{number}" for number in range(60))


def sample(seconds, text=PROSE, prompt_tokens=30, tokens=80):
    return Sample(tokens, seconds, seconds, [Answer(text, prompt_tokens, tokens, 0.1, seconds)])


def equal_pairs():
    """Samples of two servers that did the same work at the same speed."""
    seconds = dict.fromkeys(report.TARGETS, 1) | {READING: 10}
    return {row: [[sample(time), sample(time)]] for row, time in seconds.items()}


@pytest.mark.parametrize(
    ("row", "pair", "words"),
    [
        (WRITING, [sample(1, tokens=20), sample(1)], "wrote 20 and 80 tokens"),
        (READING, [sample(10), sample(10, prompt_tokens=50)], "read 30 and 50 tokens"),
        (READING, [sample(1.2), sample(10)], "a long prompt took 1.20 s"),
        (READING, [sample(10), sample(1.2)], "a long prompt took 1.20 s"),
        (WRITING, [sample(1, text="round and round it goes " * 12), sample(1)], "repeats"),
    ],
)
def test_unequal_work_voids_the_comparison_with_ollama(row, pair, words):
    check(equal_pairs())
    with pytest.raises(UnfairError, match=words):
        check(equal_pairs() | {row: [pair]})


def test_a_target_is_judged_by_the_median_ratio():
    assert report.missed(equal_pairs()) == [REWRITING]
    faster = [[sample(seconds), sample(1)] for seconds in (0.8, 0.8, 5)]
    slower = [[sample(seconds), sample(1)] for seconds in (1.1, 1.1, 0.1)]
    assert report.missed(equal_pairs() | {REWRITING: faster, WRITING: slower}) == [WRITING]
