"""The tags and special tokens (markers) that models write. Each has one `<`, at its start."""

import functools
import re

THINKING = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
CALLS = {"<tool_call>": "</tool_call>", "<function=": "</function>", "<|python_tag|>": "<|eom_id|>"}

# Harmony, the format of gpt-oss: each message has a header that names its channel.
HEADER_STARTS = ("<|start|>", "<|channel|>")
HEADER_END = "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")

STRIKE, END_OF_TEXT = "<s>", "</s>"  # also a pair of HTML tags
SPECIAL = (
    *MESSAGE_ENDS,
    END_OF_TEXT,
    "<|im_start|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<turn|>",
    "<seed:eos>",
    "<|START_RESPONSE|>",
    "<|END_RESPONSE|>",
    "<|END_OF_TURN_TOKEN|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


class MarkerFinder:
    """Finds the first of some markers in a text that may end in the middle of one."""

    def __init__(self, markers: tuple[str, ...]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, markers)))
        self._beginnings = {marker[:n] for marker in markers for n in range(1, len(marker))}

    def split(self, text: str, *, is_last: bool) -> tuple[str, str, str]:
        """Return (before, marker, rest). If the marker is "", `rest` may be the start of one."""
        if found := self._pattern.search(text):
            return text[: found.start()], found[0], text[found.end() :]
        start = text.rfind("<")
        if not is_last and start >= 0 and text[start:] in self._beginnings:
            return text[:start], "", text[start:]
        return text, "", ""


@functools.cache
def finder(*markers: str) -> MarkerFinder:
    return MarkerFinder(markers)


def ends_in_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(THINKING))
