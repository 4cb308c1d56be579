"""Lists a stored response's input items, in the full form that OpenAI returns them in."""

from collections.abc import Mapping, Sequence

import orjson

from tokenroom_gateway.json_fields import Json, JsonField
from tokenroom_gateway.response_store import Item

_MOST_ITEMS = 100


def item_page(items: Sequence[Item], query: Mapping[str, str]) -> Json:
    limit = query.get("limit", "20")
    if not (limit.isdecimal() and len(limit) <= 3 and 0 < int(limit) <= _MOST_ITEMS):
        raise JsonField(limit, "limit").invalid(f"should be a whole number from 1 to {_MOST_ITEMS}")
    if JsonField(query.get("order"), "order").one_of("asc", "desc", default="desc") == "desc":
        items = items[::-1]
    if after := query.get("after"):
        positions = {item.id: position for position, item in enumerate(items)}
        if after not in positions:
            raise JsonField(after, "after").invalid("should be the id of one of the input items")
        items = items[positions[after] + 1 :]
    page = items[: int(limit)]
    return {
        "object": "list",
        "data": [_full_form(item) for item in page],
        "first_id": page[0].id if page else "",
        "last_id": page[-1].id if page else "",
        "has_more": len(page) < len(items),
    }


def _full_form(item: Item) -> Json:
    sent = {name: value for name, value in orjson.loads(item.json).items() if value is not None}
    fields: Json = {"type": "message", "status": "completed"} | sent | {"id": item.id}
    if fields["type"] == "message":
        content = fields.get("content", [])
        parts = [content] if isinstance(content, str) else content
        fields["content"] = [_full_part(part, fields["role"]) for part in parts]
    return {"summary": []} | fields if fields["type"] == "reasoning" else fields


def _full_part(part: str | Json, role: str) -> Json:
    part = {"type": "text", "text": part} if isinstance(part, str) else part
    if part["type"] not in ("text", "input_text", "output_text"):
        return {"detail": "auto"} | part if part["type"] == "input_image" else part
    if role == "assistant":
        lists = {name: part.get(name) or [] for name in ("annotations", "logprobs")}
        return part | lists | {"type": "output_text"}
    return part | {"type": "input_text"}
