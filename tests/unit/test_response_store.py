"""The store of responses: its two limits, and fairness between keys."""

from tokenroom import Limits
from tokenroom_gateway.response_store import Item, ResponseStore

LIMITS = Limits(stored_response_bytes=100_000, stored_response_s=10)


def add(store, owner, name, size=9000, earlier=()):
    return store.add(owner, name, b"{}", [*earlier, Item(name, b"x" * size)], len(earlier))


def test_a_flood_takes_only_its_own_keys_oldest():
    store = ResponseStore(LIMITS)
    for number in range(4):
        assert add(store, "quiet", f"q{number}")
    for number in range(100):
        assert add(store, "loud", f"l{number}")
        assert store.size <= LIMITS.stored_response_bytes
    assert not add(store, "loud", "huge", size=90_000)
    assert all(store.item("quiet", f"q{number}") for number in range(4))
    assert [bool(store.response("loud", n)) for n in ("l0", "l99", "q0")] == [False, True, False]
    assert add(store, "late", "first", size=20_000)


def test_a_conversation_is_held_once_and_outlives_its_first_response():
    now = 0
    store, items = ResponseStore(LIMITS, lambda: now), ()
    for now in range(9):
        assert add(store, None, f"r{now}", earlier=[Item(item.id, item.json) for item in items])
        items = store.response(None, f"r{now}").items
    assert store.response(None, "r0")
    now = 17
    assert (store.response(None, "r7"), store.item(None, "r0")) == (None, items[0])
    now = 18
    assert (store.item(None, "r0"), store.size) == (None, 0)
