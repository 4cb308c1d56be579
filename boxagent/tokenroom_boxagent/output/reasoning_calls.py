"""Recognises tool calls that a model wrote at the very end of its reasoning."""

from tokenroom_boxagent.output import markers
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.markup_parser import MarkupParser
from tokenroom_boxagent.output.text_calls import Tools
from tokenroom_boxagent.output.tool_calls import checked_arguments

_OPENERS = markers.finder(*markers.CALLS, *markers.HEADER_STARTS)
_STEP = 256  # so that a false start is given up early, however long the chunk is


class ReasoningCalls:
    """Holds back the end of the reasoning for as long as it is nothing but calls."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held: list[str] = []
        self._parser: MarkupParser | None = None

    def feed(self, text: str) -> str:
        """Take more reasoning, and return what is certain to stay reasoning."""
        certain = []
        while text:
            if self._parser is None:
                before, opener, rest = _OPENERS.split(self.release() + text, is_last=False)
                certain.append(before)
                if not opener:
                    self._held = [rest] if rest else []
                    break
                self._parser, text = MarkupParser(ExpectedOutput(self._tools)), opener + rest
            piece, text = text[:_STEP], text[_STEP:]
            self._held.append(piece)
            if "".join(self._parser.feed(piece)).strip():  # it was only mentioned
                held = self.release()
                certain.append(held[0])
                text = held[1:] + text
        return "".join(certain)

    def release(self) -> str:
        held, self._held, self._parser = "".join(self._held), [], None
        return held

    def calls(self) -> list[tuple[str, str]]:
        """Return each call's name and arguments, if the reasoning ends in complete calls."""
        if self._parser is None:
            return []
        # These two have a closing tag. The others end with a token that engines remove.
        is_closed = "".join(self._held).startswith(("<tool_call>", "<function="))
        if is_closed and self._parser.in_call:
            return []
        rest, calls = self._parser.finish(cut_off=False), self._parser.calls
        is_whole = all(checked_arguments(arguments) for _, arguments in calls)
        return calls if is_whole and not "".join(rest).strip() else []
