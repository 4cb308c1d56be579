"""Transcription: turns a recording into its text, or into an English translation of that."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tokenroom_protocol import languages
from tokenroom_protocol.wire import CamelWire, Flag, Natural, Number, Text
from tokenroom_protocol.work.base import Delta, Demand, Result, Work

Timestamps = Literal["segment", "word"]

TOKENS_PER_SECOND = 50
"""How sound is counted in `usage`. It is the rate at which Whisper's encoder puts it out."""

_PROMPT_CHARS = 8192  # Whisper reads only the last 223 tokens
_USUAL_BYTES_PER_S = 16_000


class Word(CamelWire):
    """A word, and when it was spoken, in seconds from the start of the recording."""

    word: Text
    start: Number
    end: Number


class Segment(CamelWire):
    """A phrase or a sentence, and when it was spoken. The other fields are Whisper's own."""

    text: Text
    start: Number
    end: Number
    tokens: list[Natural] = []
    temperature: Number = 0
    avg_logprob: Number = 0
    no_speech_prob: Number = 0


class TranscriptionResult(Result):
    """The text of a recording. It is empty if the recording is silent."""

    text: Text
    language: Text | None = None
    """The code of the spoken language, if it was given or the engine has detected it."""
    duration: Number = 0
    """The length of the recording in seconds."""
    segments: list[Segment] = []
    words: list[Word] = []

    def as_delta(self) -> Delta:
        return Delta(self.text)


class TranscriptionRequest(Work[TranscriptionResult]):
    """A recording in any usual format. The box decodes it, so that it travels compressed."""

    audio: Annotated[Text, Field(alias="transcribe", min_length=1, repr=False)]
    """The file in base64."""
    language: Text | None = None
    """None has the model detect it."""
    prompt: Annotated[Text, Field(max_length=_PROMPT_CHARS)] = ""
    """Text that the speech is taken to follow, such as names in their right spelling."""
    temperature: Annotated[Number, Field(ge=0, le=1)] = 0
    translate: Flag = False
    timestamps: Timestamps | None = None
    """`segment` fills the result's `segments`, and `word` its `words` as well."""
    stream: Annotated[Flag, Field(alias="streamText")] = False
    """Whether the text comes in deltas. It has its own name, as the bridge sets `stream`."""

    @field_validator("language")
    @classmethod
    def _as_code(cls, language: str | None) -> str | None:
        if language is None or language.strip().lower() in ("", "auto"):
            return None
        if code := languages.code_of(language):
            return code
        raise ValueError("should be the ISO 639-1 code of a language that Whisper knows, like de")

    @property
    def streams(self) -> bool:
        # Even without deltas: a stream's progress renews its deadline, and an hour takes long.
        return True

    @property
    def features(self) -> frozenset[str]:
        wanted = {
            "translation": self.translate,
            "multilingual": self.language not in (None, "en"),
            f"{self.timestamps}_timestamps": self.timestamps is not None,
        }
        return frozenset(name for name in wanted if wanted[name])

    def demand(self) -> Demand:
        tokens = len(self.audio) * 3 // 4 * TOKENS_PER_SECOND // _USUAL_BYTES_PER_S
        # Any card can continue it, by starting again and skipping the text that the client has.
        return Demand(prompt_tokens=tokens, continues=frozenset())
