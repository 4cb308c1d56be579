"""The adapter for whisper.cpp's server, which holds one model and does one request at a time."""

from dataclasses import dataclass, replace
from typing import Any

from tokenroom_boxagent.engines import speech
from tokenroom_boxagent.engines.base import TRANSCRIBES, Engine, EngineModel, Speech, Vectors
from tokenroom_boxagent.engines.endpoint import Endpoint
from tokenroom_boxagent.engines.engine_errors import EngineDownError
from tokenroom_boxagent.output.json_path import at, items, text
from tokenroom_boxagent.output.partial_answer import PartialAnswer
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.features import unsupported
from tokenroom_protocol.work.base import Continues
from tokenroom_protocol.work.chat import ChatRequest
from tokenroom_protocol.work.completion import CompletionRequest
from tokenroom_protocol.work.transcription import TranscriptionRequest

# The server keeps a cancelled request's fields for the next one. So every request has them all.
_FIELDS = {
    "response_format": "verbose_json",
    "no_timestamps": "false",
    "token_timestamps": "true",
    "no_language_probabilities": "true",  # they would cost another pass of the encoder
    "no_context": "true",  # or one request's text could be the next one's prompt
    "max_len": "10000",  # or it cuts segments at 60 characters, even within a word
    "temperature_inc": "0.2",
    "audio_ctx": "0",
    "duration": "0",
}
# A short window and no second tries, as a whole window can take a minute on a CPU.
_QUICK = {"audio_ctx": "64", "temperature_inc": "0"}
# A tenth of a second is enough to have the options applied, but too little to run the model.
_OPTIONS_ONLY = {"duration": "100", "language": "en"}


@dataclass
class WhisperServer(Engine):
    endpoint: Endpoint
    name: str = "whisper"
    """What to call its model, whose name it does not tell."""
    translates: bool = True
    _has_short_window: bool = False

    async def models(self) -> list[EngineModel]:
        if text(await self.endpoint.get("/health"), "status") != "ok":
            raise EngineDownError(f"{self.endpoint.name} does not answer /health as whisper.cpp.")
        return [EngineModel(self.name, slots=1, capabilities=TRANSCRIBES)]

    async def ping(self) -> None:
        await self.endpoint.get("/health")

    async def transcribe(
        self, model: EngineModel, request: TranscriptionRequest, sound: bytes
    ) -> Speech:
        await self._restore_window()  # in case a trial was cancelled
        reply = await self._infer(request, sound, {})
        segments = list(filter(speech.is_speech, items(reply, "segments")))
        words = [word for segment in segments for word in speech.words_in(_join_tokens(segment))]
        spoken = "".join(text(segment, "text") for segment in segments)  # its own has line breaks
        return replace(speech.read_speech(reply), text=spoken.strip(), words=words)

    async def try_transcribing(self, model: EngineModel) -> set[str]:
        self._has_short_window = True
        # A model that knows only English answers in that, whatever it is asked for.
        reply = await self._infer(speech.TRIAL.model_copy(update={"language": "de"}), b"", _QUICK)
        await self._restore_window()
        features = {"segment_timestamps", "word_timestamps"}
        if text(reply, "language") != "english":
            features |= {"multilingual", "translation"} if self.translates else {"multilingual"}
        return features

    async def chat(self, model: EngineModel, request: ChatRequest, answer: PartialAnswer) -> None:
        raise unsupported(model.name, ["chat"])

    async def complete(
        self, model: EngineModel, request: CompletionRequest, output: PartialText
    ) -> None:
        raise unsupported(model.name, ["completion"])

    async def embed(self, model: EngineModel, texts: list[str], *, truncate: bool) -> Vectors:
        raise unsupported(model.name, ["embed"])

    async def render(self, model: EngineModel, request: ChatRequest) -> str:
        return ""

    async def continues(self, model: EngineModel) -> set[Continues]:
        return set()

    async def _restore_window(self) -> None:
        """Undo a trial's short window, in which the next request's language would be misheard.

        The server detects the language before it applies that request's own `audio_ctx`.
        """
        if self._has_short_window:
            await self._infer(speech.TRIAL, b"", _OPTIONS_ONLY)
            self._has_short_window = False

    async def _infer(
        self, request: TranscriptionRequest, sound: bytes, overrides: dict[str, str]
    ) -> Any:
        own = {
            "language": request.language or "auto",
            "prompt": request.prompt,
            "temperature": f"{request.temperature:f}",
            "translate": str(request.translate).lower(),
        }
        fields = list((_FIELDS | own | overrides).items())
        return await speech.post_sound(self.endpoint, "/inference", fields, sound)


def _join_tokens(segment: Any) -> list[dict[str, Any]]:
    """Return a segment's words. What the server calls words are tokens."""
    words: list[dict[str, Any]] = []
    for token in items(segment, "words"):
        piece = text(token, "word")
        if piece[:1].isspace() or not words:
            words.append({"word": "", "start": at(token, "start"), "end": at(token, "end")})
        words[-1]["word"] += piece
        if any(char.isalnum() or char == "\ufffd" for char in piece):
            words[-1]["end"] = at(token, "end")
    # A token may be half a character, which only the segment's text has whole.
    if len(spellings := text(segment, "text").split()) == len(words):
        return [word | {"word": spelled} for word, spelled in zip(words, spellings, strict=True)]
    return words
