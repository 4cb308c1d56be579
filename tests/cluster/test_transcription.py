"""Transcription on scripted engines: OpenAI's routes, long recordings, failover and limits."""

import asyncio
import io
import json
import tempfile

import aiohttp
import openai
import psutil
import pytest

from tests.support.waiting import stop, until
from tests.support.whisper import ScriptedSpeechApi, ScriptedWhisper, recording
from tokenroom import BadRequestError, Client, RequestTimeoutError

ROUTE = "/v1/audio/transcriptions"
SHORT = recording("1 one two three")
# The first window ends between `two` and the rest.
LONG = recording("one two 30 three PAUSE four")


async def add_box(cluster, node, engine=None):
    engine = engine or await cluster.engine(ScriptedWhisper)
    cluster.boxes.append(await cluster.box(node, engine, {"engines": [f"{engine.url}?model=m"]}))
    await cluster.serving(len(cluster.boxes))
    return engine


async def serve(cluster, engine=None):
    await cluster.start(boxes=0)
    return await add_box(cluster, "b0", engine)


async def sdk_for(cluster):
    await cluster.gateway()
    url = f"{cluster.gateway_url}/v1"
    sdk = openai.AsyncOpenAI(
        base_url=url, api_key="x", max_retries=0, _strict_response_validation=True
    )
    return (await cluster.exits.enter_async_context(sdk)).audio


def form(file=SHORT, **fields):
    data = aiohttp.FormData(list(fields.items()), default_to_multipart=True)
    if file is not None:
        data.add_field("file", io.BytesIO(file), filename="a")
    return data


async def refusal(http, data, **options):
    response = await http.post(ROUTE, data=data, **options)
    return response.status, (await response.json())["error"]


def decoders():
    def is_decoder(child):
        try:
            return any("audio_decoder" in word for word in child.cmdline())
        except psutil.Error:
            return False

    return list(filter(is_decoder, psutil.Process().children()))


@pytest.mark.slow
async def test_every_response_format_through_the_sdk(cluster):
    await serve(cluster)
    create = (await sdk_for(cluster)).transcriptions.create
    plain = await create(file=SHORT, model="m")
    assert (plain.text, plain.usage.seconds) == ("one two three", 2.8)
    assert await create(file=SHORT, model="m", response_format="text") == "one two three\n"
    srt = await create(file=SHORT, model="m", response_format="srt")
    assert srt == "1\n00:00:01,000 --> 00:00:02,600\none two three\n\n"
    vtt = await create(file=SHORT, model="m", response_format="vtt")
    assert vtt == "WEBVTT\n\n00:00:01.000 --> 00:00:02.600\none two three\n\n"
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    verbose = await create(file=SHORT, model="m", **options)
    assert (verbose.language, verbose.duration) == ("german", 2.8)
    assert [(s.id, s.start, s.text) for s in verbose.segments] == [(0, 1, " one two three")]
    timed = [(word.word, word.start, word.end) for word in verbose.words]
    assert timed == [("one", 1, 1.4), ("two", 1.6, 2), ("three", 2.2, 2.6)]


async def test_options_reach_the_engine_and_a_translation_is_english(cluster):
    engine = await serve(cluster)
    sdk = await sdk_for(cluster)
    options = {"language": "de-AT", "prompt": "Ada", "temperature": 0.5}
    await sdk.transcriptions.create(
        file=SHORT, model="m", extra_body={"keywords": ["Bo", "Cy"]}, **options
    )
    sent = engine.requests[-1]
    assert (sent["language"], sent["prompt"], float(sent["temperature"])) == (
        "de",
        "Ada Bo, Cy",
        0.5,
    )
    answer = await sdk.translations.create(file=SHORT, model="m", response_format="verbose_json")
    assert (answer.text, answer.language) == ("ONE TWO THREE", "english")
    # whisper-server may still have an earlier request's values.
    assert (engine.requests[-1]["language"], engine.requests[-1]["prompt"]) == ("auto", "")


async def test_a_long_recording_streams_window_by_window_and_skips_its_silence(cluster):
    engine = await serve(cluster)
    sdk = await sdk_for(cluster)
    file = recording("one two 90 three PAUSE")
    events = await sdk.transcriptions.create(file=file, model="m", stream=True)
    assert (await anext(events)).delta == "one two"
    engine.go.set()
    second, done = [event async for event in events]
    assert (second.delta, done.text) == (" three PAUSE", "one two three PAUSE")
    assert done.usage.output_tokens == 4
    assert [request["language"] for request in engine.requests] == ["auto", "de"]
    result = await cluster.ask.transcribe(file, timestamps="word")
    assert [word.start for word in result.words] == [0, 0.6, 91.2, 91.8]


async def test_no_word_is_cut_between_windows(cluster):
    await serve(cluster)
    text = " ".join(["one", "two", "three"] * 40)
    assert (await cluster.ask.transcribe(recording(text))).text == text


async def test_the_python_client_takes_a_path_a_file_or_bytes(cluster, tmp_path):
    await serve(cluster)
    (path := tmp_path / "a.flac").write_bytes(SHORT)

    def transcribe():
        with Client(cluster.url, cluster.settings().token) as client, path.open("rb") as file:
            with pytest.raises(TypeError, match="TranscriptionOptions"):
                client.transcribe(SHORT, lang="de")
            return [client.transcribe(given, model="m") for given in (str(path), file)]

    for result in await asyncio.to_thread(transcribe):
        assert (result.text, result.language, result.node) == ("one two three", "de", "b0")
        assert result.segments == result.words == []


async def test_a_bad_request_names_its_field(cluster):
    engine = await serve(cluster)
    http = await cluster.gateway()
    for data, param in [
        (form(None, model="m"), "file"),
        (form(b""), "file"),
        (form(b"not a recording"), "file"),
        (form(b"not a recording", stream="true"), "file"),
        (form(language="klingon"), "language"),
        (form(temperature="warm"), "temperature"),
        (form(temperature="nan"), "temperature"),
        (form(temperature="1.5"), "temperature"),
        (form(response_format="diarized_json"), "response_format"),
        (form(response_format="srt", stream="true"), "stream"),
        (form(stream="perhaps"), "stream"),
        (form(**{"timestamp_granularities[]": "word"}), "timestamp_granularities"),
        (form(**{"include[]": "logprobs"}), "include"),
        (form(**{"chunking_strategy[type]": "server_vad"}), "chunking_strategy"),
        (form(**{"known_speaker_names[]": "Ada"}), "known_speaker_names"),
    ]:
        status, error = await refusal(http, data)
        assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    for content_type in (
        "application/json",
        "multipart/form-data",
        "multipart/form-data; boundary=b",
    ):
        status, error = await refusal(http, b"{}\r\n", headers={"content-type": content_type})
        assert (status, "form" in error["message"]) == (400, True)
    assert engine.requests == []


async def test_a_model_is_asked_only_for_what_it_can_do(cluster):
    await serve(cluster, await cluster.engine(ScriptedWhisper, english_only=True))
    await cluster.box("chatty", models=["c"])
    await cluster.serving(1, "c")
    http = await cluster.gateway()
    assert (await cluster.ask.transcribe(SHORT, language="en")).model == "m"
    assert (await cluster.ask.chat("Hi")).model == "c"
    _, error = await refusal(http, form(model="c"))
    assert error["message"] == "The model 'c' cannot transcribe. The model 'm' can."
    status, error = await refusal(http, form(model="m", language="de"))
    assert (status, error["param"]) == (400, "language")
    with pytest.raises(BadRequestError, match="cannot translate speech"):
        await cluster.ask.transcribe(SHORT, model="m", translate=True)
    with pytest.raises(BadRequestError, match="'m' cannot chat"):
        await cluster.ask.chat("Hi", model="m")
    with pytest.raises(BadRequestError, match="'m' cannot make embeddings"):
        await cluster.ask.embed("Hi", model="m")


@pytest.mark.parametrize(
    "options",
    [
        {"task": "automatic-speech-recognition"},
        {"granularities": ["segment"]},
        {"granularities": [], "translates": False},
    ],
)
async def test_an_engine_with_openais_routes_serves_what_it_has(cluster, options):
    engine = await serve(cluster, await cluster.engine(ScriptedSpeechApi, **options))
    transcribe = cluster.ask.transcribe
    assert (await transcribe(SHORT)).text == "one two three"
    for unit in ("segment", "word"):
        if unit in engine.granularities:
            result = await transcribe(SHORT, timestamps=unit)
            assert (result.segments[0].start, len(result.words)) == (1, 3 * (unit == "word"))
        else:
            with pytest.raises(BadRequestError, match="cannot time"):
                await transcribe(SHORT, timestamps=unit)
    if engine.translates:
        assert (await transcribe(SHORT, translate=True)).text == "ONE TWO THREE"
    else:
        with pytest.raises(BadRequestError, match="cannot translate"):
            await transcribe(SHORT, translate=True)


async def test_two_cards_share_the_work_and_one_takes_over_from_a_killed_box(cluster):
    first, second = await serve(cluster), await add_box(cluster, "b1")
    tasks = [asyncio.create_task(cluster.ask.transcribe(LONG)) for _ in range(2)]
    await until(lambda: first.paused == second.paused == 1)
    await cluster.boxes[0].kill()
    second.go.set()
    results = await asyncio.gather(*tasks)
    assert {(result.text, result.node) for result in results} == {
        ("one two three PAUSE four", "b1")
    }
    assert sorted(result.attempts for result in results) == [1, 2]


@pytest.mark.parametrize("hears_the_same", [True, False])
async def test_a_stream_goes_on_after_a_killed_box_or_fails_openly(cluster, hears_the_same):
    first, second = await serve(cluster), await add_box(cluster, "b1")
    second.spell = str if hears_the_same else str.title
    second.go.set()
    response = await (await cluster.gateway()).post(ROUTE, data=form(LONG, stream="true"))
    await until(lambda: first.paused)
    await cluster.boxes[0].kill()
    lines = (await response.text()).replace("data: [DONE]", "").split("data: ")[1:]
    *deltas, last = map(json.loads, lines)
    text = "".join(event["delta"] for event in deltas)
    if hears_the_same:
        assert text == last["text"] == "one two three PAUSE four"
    else:
        assert (text, last["error"]["code"]) == ("one two", "box_offline")


async def test_a_client_that_leaves_stops_the_engine_and_the_decoder(cluster):
    engine = await serve(cluster)
    http = await cluster.gateway()
    task = asyncio.ensure_future(http.post(ROUTE, data=form(recording("PAUSE 60 one"))))
    await until(lambda: engine.paused and decoders())
    await stop(task)
    await until(lambda: engine.aborted == 1 and not decoders())
    assert (await cluster.ask.transcribe(SHORT)).text == "one two three"
    assert len(engine.requests) == 2


@pytest.mark.slow
async def test_progress_renews_the_deadline_and_a_silent_engine_does_not_hang(cluster):
    cluster.limit(deadline_s=2, engine_silence_s=0.1)
    engine = await serve(cluster, await cluster.engine(ScriptedWhisper, delay_s=0.5))
    result = await cluster.ask.transcribe(recording("one 29 " * 5))
    assert (result.text, result.attempts) == ("one one one one one", 1)
    with pytest.raises(RequestTimeoutError):
        await cluster.ask.transcribe(LONG)
    await until(lambda: engine.aborted)


async def test_an_engine_that_hangs_on_a_window_loses_its_request(cluster):
    cluster.limit(audio_window_s=0.5)
    first, second = await serve(cluster), await add_box(cluster, "b1")
    second.go.set()
    result = await cluster.ask.transcribe(LONG)
    assert (result.node, result.attempts, first.aborted) == ("b1", 2, 1)


async def test_a_file_beyond_a_frame_is_compressed_and_never_touches_the_disk(cluster, monkeypatch):
    cluster.limit(frame_bytes=300_000, audio_bytes=3_000_000, audio_s=40)
    await serve(cluster)
    http = await cluster.gateway()
    spilled, spill = [], tempfile.SpooledTemporaryFile.rollover

    def record(file):
        spilled.append(file)
        spill(file)

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", record)
    large = recording("one 12 two", "wav")
    assert len(large) > 2_000_000
    assert (await (await http.post(ROUTE, data=form(large))).json())["text"] == "one two"
    assert spilled == []
    assert (await cluster.ask.transcribe(large)).text == "one two"
    for size in (3_000_001, 3_200_000):
        status, error = await refusal(http, form(bytes(size)))
        assert (status, "limit audio_bytes" in error["message"]) == (413, True)
    with pytest.raises(BadRequestError, match="limit audio_bytes"):
        await cluster.ask.transcribe(bytes(3_000_001))
    status, error = await refusal(http, form(recording("one 45")))
    assert (status, "limit audio_s" in error["message"]) == (400, True)


async def test_an_upload_is_bounded_in_time_and_with_the_other_bodies(cluster):
    await serve(cluster)
    cluster.limit(http_stall_s=0.3, waiting_bytes=100_000)
    http = await cluster.gateway()

    async def stalling():
        yield b"--b\r\n"
        await asyncio.Event().wait()

    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert (await refusal(http, stalling(), headers=headers))[0] == 408
    assert (await refusal(http, form(bytes(200_000))))[0] == 429
    assert (await http.post(ROUTE, data=form())).status == 200
