"""Sorts what an engine sends as content into answer, reasoning and tool calls.

The outcome does not depend on where the text is cut. Only what may yet become a marker is held.
"""

import re
from collections.abc import Callable

from tokenroom_boxagent.output import markers, text_calls
from tokenroom_boxagent.output.expected_output import ExpectedOutput
from tokenroom_boxagent.output.markdown_code import CodeTracker
from tokenroom_boxagent.output.markers import finder

_MOST_HELD = 600  # of leading space, of a header, or of what may be a call's start
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_CLOSERS = tuple(markers.THINKING.values())

# Takes text and returns what is left for the next step. What must wait for more, it holds.
_Step = Callable[
    ["MarkupParser", str], str
]  # not a bound method: that cycle would keep the prompt alive


class MarkupParser:
    def __init__(self, expected: ExpectedOutput) -> None:
        self.clear = False
        """Whether text without `<` or a backtick is simply answer, and need not come here."""
        self.calls: list[tuple[str, str]] = []
        """Each with its name and its arguments."""
        self._expected = expected
        self._step: _Step = MarkupParser._answer if expected.in_answer else MarkupParser._start
        self._in_thinking = expected.in_thinking
        self._has_thought = expected.has_thought
        self._trim = not expected.in_answer and expected.has_thought != expected.in_thinking
        self._closers = _CLOSERS
        self._harmony = False
        self._struck = markers.STRIKE in expected.begun
        self._code = CodeTracker(expected.begun if expected.in_answer else "")
        self._is_last = self._cut_off = False
        self._held = self._tail = self._opener = self._recipient = ""
        self._body: list[str] = []
        self._content = self._reasoning = ""

    def feed(self, text: str) -> tuple[str, str]:
        """The content and the reasoning that can be passed on now."""
        text, self._held = self._held + text, ""
        while text:
            text = self._step(self, text)
        waits = self._held or self._tail or self._trim
        self.clear = self._step == MarkupParser._answer and self._code.settled and not waits
        sorted_out, self._content, self._reasoning = (self._content, self._reasoning), "", ""
        return sorted_out

    def finish(self, *, cut_off: bool) -> tuple[str, str]:
        self._is_last, self._cut_off = True, cut_off
        content, reasoning = self.feed("")
        if self._step == MarkupParser._call:
            self._end_call("")
        return content + self.feed("")[0], reasoning

    def note_reasoning(self) -> None:
        """The engine has sent reasoning apart, so its content is the answer."""
        if self._step == MarkupParser._start:
            self._in_thinking, self._has_thought, self._trim = False, True, True

    def _hold(self, text: str) -> str:
        self._held = text
        return ""

    def _start(self, text: str) -> str:
        """Only here does a marker open reasoning: later on, the answer is quoting it."""
        known = _CLOSERS
        if not self._has_thought:
            known += (*markers.THINKING, *markers.HEADER_STARTS)
        bare = text.lstrip()
        before, marker, rest = finder(*known).split(bare, is_last=self._is_last)
        if before or len(text) - len(bare) > _MOST_HELD or (self._is_last and not marker):
            self._step = MarkupParser._thinking if self._in_thinking else MarkupParser._answer
            return text
        if not marker:
            return self._hold(text)
        if marker in markers.HEADER_STARTS:
            self._step, self._harmony = MarkupParser._header, True
        elif marker in markers.THINKING:
            self._step, self._closers = MarkupParser._thinking, (markers.THINKING[marker],)
        else:
            self._step = MarkupParser._answer
        self._trim = True
        return rest

    def _thinking(self, text: str) -> str:
        closers = markers.MESSAGE_ENDS if self._harmony else self._closers
        before, marker, rest = finder(*closers, *markers.SPECIAL).split(text, is_last=self._is_last)
        self._reasoning += self._trimmed(before)
        if not marker:
            return self._hold(rest)
        if marker in closers:
            self._step, self._trim = (
                MarkupParser._header if self._harmony else MarkupParser._answer,
                True,
            )
        elif self._is_quoted(marker):
            self._reasoning += self._trimmed(marker)
        return rest

    def _answer(self, text: str) -> str:
        openers = tuple(markers.CALLS) if self._expected.tools else ()
        looking = finder(markers.STRIKE, *openers, *markers.SPECIAL)
        before, marker, rest = looking.split(text, is_last=self._is_last)
        self._say(before)
        if not marker:
            return self._hold(rest)
        shown = self._code.holds_marker()
        if marker in openers and not shown:
            self._step, self._opener = MarkupParser._maybe_call, marker
            return marker + rest
        if self._harmony and marker in markers.MESSAGE_ENDS:
            self._step = MarkupParser._header
        elif marker in openers:
            self._say(marker)
        elif marker == markers.STRIKE or (marker == markers.END_OF_TEXT and self._struck):
            self._struck = marker == markers.STRIKE
            self._say(marker)
        elif shown or self._expected.in_json or self._is_quoted(marker):
            self._tail += marker  # it is text, unless the answer ends here
        return rest

    def _header(self, text: str) -> str:
        end = text.find(markers.HEADER_END, 0, _MOST_HELD)
        if end < 0 and len(text) < _MOST_HELD:
            return self._hold(text)
        if end < 0:
            self._step, self._harmony = MarkupParser._answer, False
            return text
        recipient = _RECIPIENT.search(text, 0, end)
        if recipient and recipient[1] in self._expected.tools:
            self._step, self._recipient = MarkupParser._call, recipient[1]
        else:
            self._step = (
                MarkupParser._thinking
                if recipient or "analysis" in text[:end]
                else MarkupParser._answer
            )
        return text[end + len(markers.HEADER_END) :]

    def _maybe_call(self, text: str) -> str:
        rest = text[len(self._opener) :]
        verdict = text_calls.begins_call(self._opener, rest[:_MOST_HELD], self._expected.tools)
        if verdict is None and len(rest) < _MOST_HELD and not self._is_last:
            return self._hold(text)
        self._step = MarkupParser._call if verdict else MarkupParser._answer
        if not verdict:
            self._say(self._opener)
        return rest

    def _call(self, text: str) -> str:
        closers = markers.MESSAGE_ENDS if self._recipient else (markers.CALLS[self._opener],)
        before, marker, rest = finder(*closers).split(text, is_last=self._is_last)
        self._body.append(before)
        if not marker:
            return self._hold(rest)
        self._end_call(marker)
        return rest

    def _end_call(self, closer: str) -> None:
        body, recipient = "".join(self._body), self._recipient
        self._step = MarkupParser._header if recipient else MarkupParser._answer
        self._body, self._recipient = [], ""
        if self._cut_off and not closer:
            return  # half a call is no call; the finish reason tells why
        if recipient:
            self.calls.append((recipient, body))
        elif calls := text_calls.read(self._opener, body, self._expected.tools):
            self.calls += calls
            self._trim = True
        else:
            self._say(self._opener + body + ("" if closer in markers.SPECIAL else closer))

    def _is_quoted(self, marker: str) -> bool:
        return marker == markers.END_OF_TEXT or self._expected.quotes(marker)

    def _say(self, text: str) -> None:
        text = self._trimmed(text)
        self._code.feed(text)
        if self._tail and not text.strip():
            self._tail += text
        elif text:
            self._content, self._tail = self._content + self._tail + text, ""

    def _trimmed(self, text: str) -> str:
        """Drops the space that follows a marker."""
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        return text
