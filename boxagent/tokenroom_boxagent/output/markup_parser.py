"""Splits the content that an engine streams into answer, reasoning and tool calls.

"<think>Hm.</think>Yes." has the reasoning "Hm." and the answer "Yes.", wherever the stream cuts it.
Text is held back only while it may yet turn out to be a marker.
"""

import re

from tokenroom_boxagent.output import markers, text_calls
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.markdown_code import CodeTracker
from tokenroom_boxagent.output.markers import finder

_MOST_HELD = 600  # of leading space, of a header, or of what may be a call's start
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_CLOSERS = tuple(markers.THINKING.values())


class MarkupParser:
    """A state machine. Each state is a method that takes text and returns what is left of it."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.in_plain_text = False
        """Whether text without `<` or a backtick is simply answer, and need not come here."""
        self.calls: list[tuple[str, str]] = []  # each call's name and arguments
        self._expected = expected
        # Not a bound method: that reference cycle would keep the prompt alive.
        self._state = MarkupParser._answer if expected.in_answer else MarkupParser._start
        self._in_thinking = expected.in_thinking
        self._has_thought = expected.has_thought
        self._trim = not expected.in_answer and expected.has_thought != expected.in_thinking
        self._closers = _CLOSERS
        self._harmony = False
        self._in_strike = markers.STRIKE in expected.prefix
        self._code = CodeTracker(expected.prefix if expected.in_answer else "")
        self._is_last = self._cut_off = False
        self._held = ""  # text that may be the start of a marker
        self._tail = ""  # markers that count as text only if more text follows
        self._opener = self._recipient = ""  # the current call's tag, or its tool in Harmony
        self._call_text: list[str] = []
        self._content = self._reasoning = ""

    @property
    def in_call(self) -> bool:
        """Whether a call has begun and not ended."""
        return self._state == MarkupParser._call

    def feed(self, text: str) -> tuple[str, str]:
        """Take more text, and return the content and the reasoning that are now certain."""
        text, self._held = self._held + text, ""
        while text:
            text = self._state(self, text)
        is_stable = self._code.is_stable and not (self._held or self._tail or self._trim)
        self.in_plain_text = is_stable and self._state == MarkupParser._answer
        parsed, self._content, self._reasoning = (self._content, self._reasoning), "", ""
        return parsed

    def finish(self, *, cut_off: bool) -> tuple[str, str]:
        self._is_last, self._cut_off = True, cut_off
        content, reasoning = self.feed("")
        if self.in_call:
            self._end_call("")
        return content + self.feed("")[0], reasoning

    def note_reasoning(self) -> None:
        """Note that the engine sends reasoning in a field of its own, so content is the answer."""
        if self._state == MarkupParser._start:
            self._in_thinking, self._has_thought, self._trim = False, True, True

    def _hold(self, text: str) -> str:
        self._held = text
        return ""

    def _start(self, text: str) -> str:
        """Look for a marker that opens reasoning. Later in the answer, one is only quoted."""
        known = _CLOSERS
        if not self._has_thought:
            known += (*markers.THINKING, *markers.HEADER_STARTS)
        bare = text.lstrip()
        before, marker, rest = finder(*known).split(bare, is_last=self._is_last)
        if before or len(text) - len(bare) > _MOST_HELD or (self._is_last and not marker):
            self._state = MarkupParser._thinking if self._in_thinking else MarkupParser._answer
            return text
        if not marker:
            return self._hold(text)
        if marker in markers.HEADER_STARTS:
            self._state, self._harmony = MarkupParser._header, True
        elif marker in markers.THINKING:
            self._state, self._closers = MarkupParser._thinking, (markers.THINKING[marker],)
        else:
            self._state = MarkupParser._answer
        self._trim = True
        return rest

    def _thinking(self, text: str) -> str:
        closers = markers.MESSAGE_ENDS if self._harmony else self._closers
        before, marker, rest = finder(*closers, *markers.SPECIAL).split(text, is_last=self._is_last)
        self._reasoning += self._trimmed(before)
        if not marker:
            return self._hold(rest)
        if marker in closers:
            self._state = MarkupParser._header if self._harmony else MarkupParser._answer
            self._trim = True
        elif self._is_quoted(marker):
            self._reasoning += self._trimmed(marker)
        return rest

    def _answer(self, text: str) -> str:
        openers = tuple(markers.CALLS) if self._expected.tools else ()
        markers_here = finder(markers.STRIKE, *openers, *markers.SPECIAL)
        before, marker, rest = markers_here.split(text, is_last=self._is_last)
        self._add_content(before)
        if not marker:
            return self._hold(rest)
        in_code = self._code.is_in_code()
        if marker in openers and not in_code:
            self._state, self._opener = MarkupParser._maybe_call, marker
            return marker + rest
        if self._harmony and marker in markers.MESSAGE_ENDS:
            self._state = MarkupParser._header
        elif marker in openers:
            self._add_content(marker)
        elif marker == markers.STRIKE or (marker == markers.END_OF_TEXT and self._in_strike):
            self._in_strike = marker == markers.STRIKE
            self._add_content(marker)
        elif in_code or self._expected.in_json or self._is_quoted(marker):
            self._tail += marker  # it is text, unless the answer ends here
        return rest

    def _header(self, text: str) -> str:
        """Read a Harmony message's header, which says if a call, reasoning or answer follows."""
        end = text.find(markers.HEADER_END, 0, _MOST_HELD)
        if end < 0 and len(text) < _MOST_HELD:
            return self._hold(text)
        if end < 0:
            self._state, self._harmony = MarkupParser._answer, False
            return text
        recipient = _RECIPIENT.search(text, 0, end)
        if recipient and recipient[1] in self._expected.tools:
            self._state, self._recipient = MarkupParser._call, recipient[1]
        elif recipient or "analysis" in text[:end]:
            self._state = MarkupParser._thinking
        else:
            self._state = MarkupParser._answer
        return text[end + len(markers.HEADER_END) :]

    def _maybe_call(self, text: str) -> str:
        rest = text[len(self._opener) :]
        is_call = text_calls.begins_call(self._opener, rest[:_MOST_HELD], self._expected.tools)
        if is_call is None and len(rest) < _MOST_HELD and not self._is_last:
            return self._hold(text)
        self._state = MarkupParser._call if is_call else MarkupParser._answer
        if not is_call:
            self._add_content(self._opener)
        return rest

    def _call(self, text: str) -> str:
        closers = markers.MESSAGE_ENDS if self._recipient else (markers.CALLS[self._opener],)
        before, marker, rest = finder(*closers).split(text, is_last=self._is_last)
        self._call_text.append(before)
        if not marker:
            return self._hold(rest)
        self._end_call(marker)
        return rest

    def _end_call(self, closer: str) -> None:
        body, recipient = "".join(self._call_text), self._recipient
        self._state = MarkupParser._header if recipient else MarkupParser._answer
        self._call_text, self._recipient = [], ""
        if self._cut_off and not closer:
            return  # half a call is no call; the finish reason tells why
        if recipient:
            self.calls.append((recipient, body))
        elif calls := text_calls.parse(self._opener, body, self._expected.tools):
            self.calls += calls
            self._trim = True
        else:
            self._add_content(self._opener + body + ("" if closer in markers.SPECIAL else closer))

    def _is_quoted(self, marker: str) -> bool:
        return marker == markers.END_OF_TEXT or self._expected.quotes(marker)

    def _add_content(self, text: str) -> None:
        text = self._trimmed(text)
        self._code.feed(text)
        if self._tail and not text.strip():
            self._tail += text
        elif text:
            self._content, self._tail = self._content + self._tail + text, ""

    def _trimmed(self, text: str) -> str:
        """Drop the white space that follows a marker."""
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        return text
