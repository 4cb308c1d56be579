"""Joins a Responses request with the stored items that it names, and stores its response."""

import hashlib

import orjson

from tokenroom_gateway.caller import Caller
from tokenroom_gateway.dialects.responses.items import type_of
from tokenroom_gateway.dialects.responses.request import input_items
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_gateway.response_store import Item
from tokenroom_protocol.item_counts import check_item_counts
from tokenroom_protocol.text import shorten

_WHY_FORGOTTEN = (
    "A gateway keeps responses in memory, for the API key that made them, within the limits "
    "stored_response_s and stored_response_bytes."
)
_SEND_ALL = "Send the whole conversation in `input`, with `store: false`."


class History:
    """The conversation of one request: the previous response's items, and then its own."""

    def __init__(self, caller: Caller, body: JsonField) -> None:
        self._store, self._owner = caller.app.responses, caller.owner
        self._limit = self._bytes_left = caller.app.limits.frame_bytes
        self._stored: list[Item | None] = []
        """For each of `items`, its stored form if it came from the store."""
        self.items: list[JsonField] = []
        if (previous := body["previous_response_id"]).text(""):
            response = self._store.response(self._owner, previous.text())
            if response is None:
                raise _unknown_previous(previous)
            for item in response.items:
                self._add_stored(item, previous)
        for field in input_items(body):
            if type_of(field) != "item_reference":
                self.items.append(field)
                self._stored.append(None)
            elif found := self._store.item(self._owner, field["id"].text()):
                self._add_stored(found, field)
            else:
                raise not_found("Item", field["id"].text(), "input", _SEND_ALL)
        if any(self._stored):
            check_item_counts({"input": [item.value for item in self.items]}, caller.app.limits)

    def save(self, response: Json) -> bool:
        """Store a finished response with its conversation. Return whether there was room."""
        items: list[Item] = []
        for field, stored in zip(self.items, self._stored, strict=True):
            items.append(stored or _new_item(field, items[-1].id if items else ""))
        output = [Item(item["id"], _compact(item)) for item in response["output"]]
        rest = _compact(response | {"output": []})
        return self._store.add(self._owner, response["id"], rest, items + output, len(items))

    def _add_stored(self, item: Item, source: JsonField) -> None:
        # A short request could otherwise name one large item a million times.
        self._bytes_left -= len(item.json)
        if self._bytes_left < 0:
            raise source.invalid(
                f"the stored conversation is too large (limit frame_bytes: {self._limit}); "
                "start a new one"
            )
        self.items.append(source.with_value(orjson.loads(item.json)))
        self._stored.append(item)


def not_found(thing: str, name: str, param: str | None = None, advice: str = "") -> HttpError:
    """Return OpenAI's error for an unknown id. Clients look for its first sentence."""
    message = f"{thing} with id '{shorten(name)}' not found. {_WHY_FORGOTTEN} {advice}"
    error = HttpError(404, "not_found", message.rstrip())
    error.details["param"] = param
    return error


def _unknown_previous(field: JsonField) -> HttpError:
    error = not_found("Previous response", field.text(), field.path, _SEND_ALL)
    error.status, error.code = 400, "previous_response_not_found"
    return error


def _new_item(field: JsonField, id_before: str) -> Item:
    """Return an item to store. One without an id gets the same id whenever it is replayed."""
    json = _compact(field.value)
    if not isinstance(item_id := field["id"].value, str) or not item_id:
        digest = hashlib.blake2b(id_before.encode() + json, digest_size=12).hexdigest()
        item_id = ("msg_" if type_of(field) == "message" else "item_") + digest
    return Item(item_id, json)


def _compact(value: object) -> bytes:
    """Return JSON in memory of its own size. orjson's result can keep a much larger buffer."""
    return bytes(memoryview(orjson.dumps(value)))
