"""Translates a completion with a suffix to llama-server's /infill, and its events back."""

from tokenroom_boxagent.engines import logprobs
from tokenroom_boxagent.engines.rewording import Body, without
from tokenroom_boxagent.output.json_path import at, count, parse, text
from tokenroom_boxagent.output.partial_text import PartialText
from tokenroom_protocol.work.base import Usage
from tokenroom_protocol.work.completion import CompletionRequest


class InfillStream:
    def __init__(self, output: PartialText, request: CompletionRequest) -> None:
        self.prompt = ""
        """The prompt that the engine built. Its last event has it."""
        self._output = output
        self._request = request

    def body(self, completion_body: Body) -> Body:
        return without(completion_body, "prompt", "suffix") | {
            "input_prefix": self._request.prompt,
            "input_suffix": self._request.suffix,
            "input_extra": [file.to_payload() for file in self._request.files or ()],
        }

    def add(self, data: bytes) -> bool:
        """Add an event to the output. False means that it is an error."""
        event, output = parse(data), self._output
        if self._request.logprobs:
            entries = logprobs.read(at(event, "completion_probabilities"), self._request)
            output.add_scored_text(text(event, "content"), entries)
        else:
            output.add_text(text(event, "content"))
        if at(event, "stop"):
            self.prompt = text(event, "prompt")
            output.finish_reason = "length" if at(event, "stop_type") == "limit" else "stop"
            output.usage = Usage(
                prompt_tokens=count(event, "tokens_evaluated"),
                completion_tokens=count(event, "tokens_predicted"),
                cached_tokens=count(event, "timings", "cache_n"),
            )
        return not at(event, "error")
