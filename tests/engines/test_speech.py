"""OpenAI's whisper-tiny on a real whisper-server that the box starts, and espeak-ng's voice."""

import re
import shutil
import subprocess

import numpy as np
import openai
import pytest

from tests.conftest import CACHE, missing
from tests.support import debian, whisper_model
from tests.support.releases import Releases
from tests.support.whisper import FORMATS, encode, read_wav
from tokenroom_boxagent.builds.whisper import TAG

pytestmark = pytest.mark.slow

SENTENCE = "Please open the window and turn on the light in the kitchen."
SECOND = "Thank you very much for your help."


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture
def speak(program_on_path, tmp_path):
    """Records sentences. A number among them is a pause of so many seconds."""
    espeak, path = program_on_path("espeak-ng"), tmp_path / "spoken.wav"

    def record(kind, *parts, voice="en-us"):
        samples = []
        for part in parts:
            if isinstance(part, str):
                subprocess.run([espeak, "-v", voice, "-s", "140", "-w", path, part], check=True)
                spoken, rate = read_wav(path.read_bytes())
            samples.append(spoken if isinstance(part, str) else np.zeros(part * rate, np.int16))
        return encode(np.concatenate(samples), kind, rate)

    return record


@pytest.fixture
def load(cluster, tmp_path, monkeypatch):
    """Loads the model as `w` on a box that has no engine yet, and returns the SDK's `audio`."""
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    (models := tmp_path / "models").mkdir()
    shutil.copy(whisper_model.converted(CACHE), models / "ggml-tiny.bin")

    async def start(**settings):
        cluster.limit(box_silence_s=10, bridge_silence_s=10)
        await cluster.start(boxes=0)
        await cluster.own_box(model_dir=models, threads=1, **settings)
        await cluster.order("load", model="w", source="ggml-tiny.bin")
        await cluster.serving(1, "w")
        await cluster.gateway()
        url = f"{cluster.gateway_url}/v1"
        sdk = openai.AsyncOpenAI(
            base_url=url, api_key="x", max_retries=0, _strict_response_validation=True
        )
        return (await cluster.exits.enter_async_context(sdk)).audio

    return start


@pytest.fixture
async def audio(load):
    """On Debian's build, which the box fetches as whisper.cpp's release."""
    try:
        archive = debian.archive(CACHE, TAG, debian.WHISPER)
    except debian.UnavailableError as error:
        missing(f"Debian's whisper.cpp ({error})")
    with Releases() as releases:
        releases.add(TAG, {archive.name: archive})
        return await load(whisper_releases=releases.url)


async def test_a_spoken_sentence_comes_back_as_its_words_with_their_times(cluster, audio, speak):
    (listed,) = await cluster.ask.models()
    assert listed.capabilities == ["transcription"]
    assert all(map(listed.can, ("translation", "multilingual", "word_timestamps")))
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    file = speak("webm", SENTENCE)
    heard = await audio.transcriptions.create(file=file, model="w", language="en", **options)
    assert words(heard.text) == [word.word.lower() for word in heard.words] == words(SENTENCE)
    assert "".join(segment.text for segment in heard.segments).strip() == heard.text
    times = [time for word in heard.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert times[0] < 0.5
    assert heard.duration - 1 < times[-1] <= heard.duration


async def test_every_format_that_phones_and_browsers_record(audio, speak):
    for kind in FORMATS:
        file = speak(kind, SENTENCE)
        heard = await audio.transcriptions.create(file=file, model="w", language="en")
        assert (kind, words(heard.text)) == (kind, words(SENTENCE))


async def test_subtitles_put_each_sentence_where_it_was_spoken(audio, speak):
    file = speak("ogg", SENTENCE, 60, SECOND)
    for form, start, number, mark in (("srt", "", r"\d\n", ","), ("vtt", "WEBVTT\n\n", "", r"\.")):
        options = {"response_format": form, "language": "en"}
        text = await audio.transcriptions.create(file=file, model="w", **options)
        clock = rf"00:(\d\d:\d\d){mark}\d{{3}}"
        cue = rf"{number}{clock} --> {clock}\n(.+)\n\n"
        assert re.fullmatch(f"{start}({cue}){{2}}", text), text
        first, second = re.findall(cue, text)
        assert (words(first[2]), words(second[2])) == (words(SENTENCE), words(SECOND))
        assert "00:00" == first[0] < first[1] <= "00:05"
        assert "01:03" <= second[0] < second[1] <= "01:08"


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's own, about translations
async def test_another_language_is_detected_from_the_first_request_on_and_translated(audio, speak):
    file = speak("mp3", "Guten Morgen. Ich habe einen Hund und eine Katze.", voice="de")
    heard = await audio.transcriptions.create(file=file, model="w", response_format="verbose_json")
    assert heard.language == "german"
    assert {"morgen", "ich"} <= set(words(heard.text))
    english = await audio.translations.create(file=file, model="w")
    assert "i have a" in " ".join(words(english.text))  # so small a model gets no further


@pytest.mark.timeout(600)
async def test_conda_forges_build_hears_the_same(cluster, load, speak):
    audio = await load(cache=CACHE)
    heard = await audio.transcriptions.create(file=speak("m4a", SENTENCE), model="w", language="en")
    assert words(heard.text) == words(SENTENCE)
    (_, box) = await cluster.operator()
    assert "conda-forge's whisper.cpp" in box.status.detail.notices[0].message
