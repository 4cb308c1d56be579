"""Placement counts each box's line: its round trip, its rate, and what it has carried."""

import pytest

from tests.support.peers import user
from tests.support.rig import Rig
from tokenroom_bridge.placement import line_contents

LAN = {"roundTripMs": 1, "receiveBytesPerS": 100_000_000}
DSL = {"roundTripMs": 30, "receiveBytesPerS": 200_000}
RELEASED = None

pytestmark = pytest.mark.parametrize("policy", ["least-in-flight", "earliest-finish"])


def picture(mark="A", size=3_000_000):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{mark * size}"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}]


def follow_up(messages):
    return [*messages, {"role": "assistant", "content": "Well, " * 200}, *user("And then?")]


class Room:
    """Its cards read 10,000 and write 100 tokens a second, divided by their slowness."""

    def __init__(self, policy, lines, slowness=None, measured=True, **limits):
        self.rig = Rig(policy=policy, **limits)
        self.lines, self.slowness, self.count = lines, slowness or {}, 0
        for box in lines:
            self.report(box)
        for box in [*lines, *lines] if measured else ():
            self.serve_on(box, user(f"{self.count} " * 500))

    def report(self, box, state="ready"):
        self.rig.box(box, agent={"line": self.lines[box]}, slots=2, ctx=0, state=state)

    def start(self, messages, **fields):
        self.count += 1
        (dispatch,) = self.rig.ask(f"r{self.count}", messages=messages, **fields)
        return dispatch

    def serve(self, messages, line_s=0.0, **fields):
        """Returns the box that got it."""
        dispatch = self.start(messages, **fields)
        factor = self.slowness.get(dispatch.to, 1)
        self.rig.now += line_s + 1.1 * factor
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        times = {"firstTokenMs": round(100 * factor), "elapsedMs": round(1100 * factor)}
        self.rig.answer(dispatch, usage=usage, **times)
        return dispatch.to

    def serve_on(self, box, messages, **options):
        others = [other for other in self.lines if other != box]
        for other in others:
            self.report(other, "cooling")
        assert self.serve(messages, **options) == box
        for other in others:
            self.report(other)

    def restart_engines(self):
        """Their prompt caches are then empty, but the lines still have what they carried."""
        for box in self.lines:
            self.report(box, "restarting")
            self.report(box)


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize(
    ("friend", "home"),
    [(DSL, LAN), ({"roundTripMs": 30}, {"roundTripMs": 0}), (DSL, RELEASED), (RELEASED, LAN)],
)
def test_pictures_stay_at_home(policy, friend, home, measured):
    room = Room(policy, {"friend": friend, "home": home}, measured=measured)
    assert [room.serve(picture(mark)) for mark in "ABC"] == ["home"] * 3


def test_a_recording_stays_at_home(policy):
    room = Room(policy, {"friend": DSL, "home": LAN})
    for box, line in room.lines.items():
        room.rig.box(box, agent={"line": line}, features=["transcription"])
    assert room.start(None, transcribe="AAAA" * 500_000).to == "home"


def test_a_faster_card_behind_a_slow_line_gets_what_is_worth_sending(policy):
    room = Room(policy, {"friend": DSL, "home": LAN}, slowness={"home": 3})
    assert room.serve(user("a short question")) == "friend"
    assert room.serve(picture("A", 100_000)) == "friend"
    assert room.serve(picture("B")) == "home"


def test_a_shared_system_prompt_draws_no_picture_over_a_slow_line(policy):
    room, system = Room(policy, {"friend": DSL, "home": LAN}), {"role": "system"}
    system["content"] = "Be brief. " * 400
    room.serve_on("friend", [system, *user("hi")])
    assert room.serve([system, *picture()]) == "home"


def test_only_earliest_finish_puts_the_line_before_the_load(policy):
    room = Room(policy, {"friend": DSL, "home": LAN})
    places = [room.start(picture(mark)).to for mark in "AB"]
    assert places == ["home", "friend" if policy == "least-in-flight" else "home"]


@pytest.mark.parametrize("opening", [picture(), user("long text " * 40_000)], ids=["image", "text"])
@pytest.mark.parametrize("holder", ["a", "b"])
def test_a_follow_up_goes_to_the_line_that_carried_it_though_the_engine_forgot(
    policy, holder, opening
):
    room = Room(policy, {"a": DSL, "b": DSL})
    room.serve_on(holder, opening)
    for _ in range(2):
        room.restart_engines()
        opening = follow_up(opening)
        assert room.serve(opening) == holder


@pytest.mark.parametrize(
    "loss", [None, "other caller", "time", "other content", "restart", "plain relay"]
)
def test_a_line_holds_content_only_for_its_requester_and_within_its_limits(policy, loss):
    limits = {"line_cache_s": 100, "line_cache_bytes": 5_000_000}
    quicker = DSL | {"receiveBytesPerS": 400_000}
    holder = DSL | {"wholeFrames": loss == "plain relay"}
    room = Room(policy, {"holder": holder, "quicker": quicker}, **limits)
    room.serve_on("holder", picture(), requester="me")
    if loss == "time":
        room.rig.now += 100
    elif loss == "other content":
        room.serve_on("holder", picture("B"), requester="me")
    elif loss == "restart":
        room.rig.kill("holder")
        room.lines = {"again": DSL, "quicker": quicker}
    room.restart_engines()
    box = room.serve(follow_up(picture()), requester="you" if loss == "other caller" else "me")
    assert box == ("quicker" if loss else "holder")


def test_a_released_box_is_sent_everything_again(policy):
    room = Room(policy, {"released": RELEASED, "home": LAN})
    room.serve_on("released", picture())
    room.restart_engines()
    assert room.serve(follow_up(picture())) == "home"


def test_an_upload_that_is_over_does_not_count_again(policy):
    room = Room(policy, {"friend": DSL, "home": LAN}, slowness={"home": 1.5})
    room.serve_on("friend", picture(), line_s=11)
    room.restart_engines()
    assert room.serve(follow_up(picture())) == "friend"
    assert room.serve(user("a short question")) == "friend"


def test_lines_that_differ_only_by_noise_share_the_work(policy):
    room = Room(policy, {"a": LAN, "b": {"roundTripMs": 4, "receiveBytesPerS": 20_000_000}})
    assert {room.start(user(f"{n} " * 20_000)).to for n in range(2)} == {"a", "b"}
    if policy == "least-in-flight":
        assert {room.serve(user(f"{n}, " * 20_000)) for n in range(2)} == {"a", "b"}


def test_the_record_of_what_lines_carried_is_bounded(policy, monkeypatch):
    monkeypatch.setattr(line_contents, "_MOST_ENTRIES", 20)
    room = Room(policy, {"a": DSL, "b": DSL})
    for n in range(10):
        room.serve(user(f"{n} " * 10_000))
    assert len(room.rig.bridge._placer._line_contents) == 20
