"""Reads a request for a transcription or a translation, and writes the answer in its format."""

import html
import zlib
from dataclasses import dataclass

from starlette.datastructures import FormData
from starlette.responses import Response

from tokenroom_gateway.dialects.encoding import event
from tokenroom_gateway.dialects.errors import openai_error
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported, validate
from tokenroom_gateway.reply import Writer, card_headers, json_response
from tokenroom_protocol import languages
from tokenroom_protocol.errors import TokenroomError
from tokenroom_protocol.work.base import Delta
from tokenroom_protocol.work.transcription import Segment, TranscriptionRequest, TranscriptionResult

_FORMATS = ("json", "text", "srt", "verbose_json", "vtt")
_LISTS = {"timestamp_granularities", "include", "languages", "keywords"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_UNSUPPORTED: Unsupported = {
    "include": (),
    "chunking_strategy": ("auto",),
    "known_speaker_names": (),
    "known_speaker_references": (),
}


def read_request(
    form: FormData, *, translate: bool
) -> tuple[TranscriptionRequest, "TranscriptWriter"]:
    """Read all fields but the file, so that a mistake is refused before that is converted."""
    body = _fields_of(form)
    body.refuse(_UNSUPPORTED)
    if len(list(body["languages"])) > 1:
        raise body["languages"].unsupported("Name one language, or none to have it detected.")
    response_format = body["response_format"].one_of(*_FORMATS, default="json")
    field = body["timestamp_granularities"]
    granularities = {entry.one_of("word", "segment") for entry in field} or {"segment"}
    if "word" in granularities and response_format != "verbose_json":
        raise field.invalid("`word` needs the `response_format` verbose_json")
    is_timed = response_format not in ("json", "text")
    if body["stream"].flag() and is_timed:
        raise body["stream"].invalid("needs the `response_format` json or text")
    # Whisper takes a list of spellings as a prompt.
    prompt = [body["prompt"].text(""), ", ".join(word.text() for word in body["keywords"])]
    fields = {
        "transcribe": "-",
        "language": body["language"] or next(iter(body["languages"]), None),
        "prompt": " ".join(filter(None, prompt)),
        "translate": translate,
        "timestamps": ("word" if "word" in granularities else "segment") if is_timed else None,
        "streamText": body["stream"],
    }
    work = validate(TranscriptionRequest, fields | body.pick("model", "temperature"))
    return work, TranscriptWriter(response_format, granularities, translate)


def _fields_of(form: FormData) -> JsonField:
    """Return a form's text fields as JSON would have them. An empty one counts as absent."""
    fields: Json = {}
    for key, value in form.multi_items():
        name = key.partition("[")[0]  # as in `include[]`, or `chunking_strategy[type]`
        if isinstance(value, str) and value:
            fields[name] = [*fields.get(name, ()), value] if name in _LISTS else value
    if "stream" in fields:
        fields["stream"] = _FLAGS.get(fields["stream"].lower(), fields["stream"])
    if "temperature" in fields:
        try:
            fields["temperature"] = float(fields["temperature"])
        except ValueError:
            raise JsonField(None, "temperature").invalid("should be a number") from None
    return JsonField(fields)


@dataclass
class TranscriptWriter(Writer[TranscriptionResult]):
    response_format: str
    granularities: set[str]
    is_translation: bool

    def response(self, result: TranscriptionResult) -> Response:
        """Return the answer to a request that does not stream."""
        headers = card_headers(result)
        match self.response_format:
            case "text":
                return Response(result.text + "\n", 200, headers, "text/plain")
            case "srt":
                return Response(_srt(result.segments), 200, headers, "text/plain")
            case "vtt":
                return Response(_vtt(result.segments), 200, headers, "text/vtt")
        return json_response(self.write_body(result), 200, headers)

    def write_body(self, result: TranscriptionResult) -> Json:
        body: Json = {"text": result.text}
        if not self.is_translation:
            body["usage"] = {"type": "duration", "seconds": result.duration}
        if self.response_format != "verbose_json":
            return body
        language = "en" if self.is_translation else result.language
        body["task"] = "translate" if self.is_translation else "transcribe"
        body["language"] = languages.NAMES.get(language or "", "unknown")
        body["duration"] = result.duration
        if "segment" in self.granularities:
            body["segments"] = [_segment(*numbered) for numbered in enumerate(result.segments)]
        if "word" in self.granularities:
            body["words"] = [word.model_dump() for word in result.words]
        return body

    def write_start(self, model: str) -> bytes:
        return b""

    def write_delta(self, delta: Delta) -> bytes:
        return event({"type": "transcript.text.delta", "delta": delta.content})

    def write_keepalive(self) -> bytes:
        return self.write_delta(Delta())

    def write_end(self, result: TranscriptionResult) -> bytes:
        usage = {
            "type": "tokens",
            "input_tokens": result.usage.prompt_tokens,
            "output_tokens": result.usage.completion_tokens,
            "total_tokens": result.usage.total_tokens,
        }
        done = {"type": "transcript.text.done", "text": result.text, "usage": usage}
        return event(done) + b"data: [DONE]\n\n"

    def write_error(self, error: TokenroomError) -> bytes:
        return event({"error": openai_error(error)})


def _segment(number: int, segment: Segment) -> Json:
    text = segment.text.encode()
    ratio = len(text) / len(zlib.compress(text))  # Whisper's measure of repetition
    place = {"id": number, "seek": round(segment.start * 100)}
    return place | segment.model_dump() | {"compression_ratio": ratio}


def _srt(segments: list[Segment]) -> str:
    cues = (f"{_span(segment, ',')}\n{_one_line(segment)}\n\n" for segment in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def _vtt(segments: list[Segment]) -> str:
    cues = (f"{_span(s, '.')}\n{html.escape(_one_line(s), quote=False)}\n\n" for s in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())  # an empty line would end the cue


def _span(segment: Segment, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, ms = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{ms:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
