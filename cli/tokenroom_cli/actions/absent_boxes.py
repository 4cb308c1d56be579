"""Words the boxes that only the bridge can tell of: the silent, the lost and the sleeping."""

import shlex
from dataclasses import dataclass

from tokenroom_cli.output.terminal import command_name
from tokenroom_protocol.cards import Rest
from tokenroom_protocol.overview import AsleepBox, BoxLoad, Overview


@dataclass(frozen=True)
class MissingBox:
    """A box that the bridge knows, and that did not answer."""

    load: BoxLoad
    gone_ms: int | None = None
    """None while the bridge still counts it as online."""

    def to_payload(self) -> dict[str, object]:
        cards = [card.to_payload() for card in self.load.cards]
        return {"node": self.load.node, "state": self.state, "goneMs": self.gone_ms, "cards": cards}

    @property
    def state(self) -> str:
        return "silent" if self.gone_ms is None else "lost"

    def remark(self) -> str:
        if self.gone_ms is None:
            return f"{self.load.node}: It did not answer in time. It may be slow, or just lost."
        seconds = self.gone_ms // 1000
        ago = f"{seconds} s" if seconds < 120 else f"{seconds // 60} min"
        return (
            f"{self.load.node}: Lost {ago} ago. "
            f"Check that `{command_name()} box` runs there, and reaches the relay."
        )


def missing_boxes(overview: Overview, answering: set[str]) -> list[MissingBox]:
    known = {box.node: MissingBox(box) for box in overview.boxes}
    known |= {box.node: MissingBox(box, box.gone_ms) for box in overview.gone}
    sleeping = {box.node for box in overview.asleep}
    return [known[node] for node in sorted(known.keys() - answering - sleeping)]


def absent_rows(box: BoxLoad, state: str) -> list[list[str]]:
    cards = [[card.gpu, card.gpu_name, card.model] for card in box.cards] or [["-"] * 3]
    return [[box.node, *card, state, *["-"] * 4] for card in cards]


def sleep_remark(box: AsleepBox) -> str:
    """Say how a sleeping box can be woken, or why it cannot."""
    if box.rest == Rest.WAKING:
        return "It is being woken."
    command = f"`{command_name()} wake {shlex.quote(box.node)}`"
    if box.fault:
        return f"{box.fault} {command} tries again."
    if not box.neighbours:
        return "It sleeps, and no neighbour that could wake it is online. Switch it on to use it."
    if any(card.rest == Rest.PAUSED for card in box.cards):
        resume = f"`{command_name()} resume {shlex.quote(box.node)}`"
        return f"It sleeps, and is paused. To use it, run {command} and then {resume}."
    return f"It sleeps. A request for one of its models wakes it, and so does {command}."
