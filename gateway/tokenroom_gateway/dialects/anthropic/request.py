"""Reads a Messages request into a ChatRequest."""

from collections.abc import Iterator

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.anthropic.signature import thinking_in
from tokenroom_gateway.dialects.anthropic.tools import MessageTools
from tokenroom_gateway.dialects.conversation import Conversation
from tokenroom_gateway.dialects.parts import Image, Part, Unreadable, image_at, unknown_part
from tokenroom_gateway.dialects.tools import earlier_call
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_gateway.left_out import IMAGES
from tokenroom_protocol.work.chat import ChatRequest

_UNSUPPORTED: Unsupported = {"compaction": (), "thread": (), "resumption": ()}
_FOR_HOSTED_TOOLS: Unsupported = {"container": (), "mcp_servers": ([],)}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
# Claude Code's first system block. It differs on each turn, which would void the prompt cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def read_request(body: JsonField) -> ChatRequest:
    body.refuse(_UNSUPPORTED)
    body.leave_out(_FOR_HOSTED_TOOLS)
    body["output_config"].leave_out({"task_budget": ()})
    history = _History(body)
    return options.chat_request(
        body.pick("model", "stream", "temperature", "top_p", "top_k")
        | history.tools.fields_for(body["tool_choice"])
        | options.template_fields(body, JsonField(_effort(body["thinking"], history.effort)))
        | {
            "messages": history.conversation.messages(body["messages"]),
            "max_tokens": 1 if only_fills_cache(body) else body["max_tokens"],
            "stop": body["stop_sequences"],
            "response_format": _format(body["output_config"]["format"] or body["output_format"]),
        }
    )


def only_fills_cache(body: JsonField) -> bool:
    """Return whether the request wants no answer. Engines need a limit of one token anyway."""
    return body["max_tokens"].integer(1) == 0


def _format(field: JsonField) -> Json | None:
    if not field:
        return None
    field["type"].one_of("json_schema")
    return options.schema_format(field["schema"])


def _effort(thinking: JsonField, effort: JsonField) -> str | None:
    if not thinking:
        return options.effort_of(effort)
    if thinking["type"].one_of("enabled", "adaptive", "between_tools", "disabled") == "disabled":
        return options.THINKING_OFF
    if thinking["budget_tokens"] and not effort:
        return options.effort_for_budget(thinking["budget_tokens"])
    return options.effort_of(effort) or options.THINKING_ON


class _History:
    """Reads a request's messages, whose blocks can also change its tools and its effort."""

    def __init__(self, body: JsonField) -> None:
        self.conversation = Conversation()
        self.tools = MessageTools(body["tools"])
        self.effort = body["output_config"]["effort"]
        system = [_without_billing(part) for part in self._parts(body["system"])]
        self.conversation.add_message("system", system)
        messages = list(body["messages"])
        if not messages:
            raise body["messages"].invalid("should be a list with at least one message")
        roles = [message["role"].one_of("user", "assistant", "system") for message in messages]
        last_user = max((n for n, role in enumerate(roles) if role == "user"), default=0)
        for number, (role, message) in enumerate(zip(roles, messages, strict=True)):
            self.effort = message["output_config"]["effort"] or self.effort
            if message["clear_at"].value != "next_user_message" or number > last_user:
                self._read_turn(role, message["content"])
        kept = map(_thinking_turns_kept_by, body["context_management"]["edits"])
        if counts := [count for count in kept if count is not None]:
            self.conversation.drop_reasoning(min(counts))

    def _read_turn(self, role: str, content: JsonField) -> None:
        conversation, parts, blocks = self.conversation, list[Part](), _blocks(content)
        for block in blocks:
            match role, block["type"].text():
                case "assistant", "thinking":
                    hidden = thinking_in(block["signature"].text(""))
                    conversation.add_reasoning(block["thinking"].text("") or hidden)
                case "assistant", "tool_use":
                    call = earlier_call(block["id"].text(), block["name"], block["input"])
                    conversation.add_call(call)
                case "user", "tool_result":
                    failed: list[Part] = ["Error:"] if block["is_error"].flag() else []
                    result = failed + list(self._parts(block["content"]))
                    conversation.add_result(block["tool_use_id"].text(), result)
                case "system", "tool_addition" | "tool_removal":
                    self.tools.change(block)
                case "assistant", "compaction":
                    conversation.add_message("user", [block["content"].text("")])
                case "assistant", kind if kind not in ("text", "image", "document"):
                    # Redacted thinking, or a hosted tool's call or result. A placeholder in the
                    # model's own turn would teach it to write them.
                    block.left_out.add(kind)
                case _:
                    parts += self._block_parts(block)
        if parts or not blocks:
            # Agents put a tool's PDF or picture beside its result, and replay that on every turn.
            has_result = any(block["type"].value == "tool_result" for block in blocks)
            conversation.add_message(role, parts, is_question=not has_result)

    def _parts(self, content: JsonField) -> Iterator[Part]:
        for block in _blocks(content):
            yield from self._block_parts(block)

    def _block_parts(self, block: JsonField) -> Iterator[Part]:
        match block["type"].text():
            case "text":
                yield block["text"].text()
            case "image":
                yield _image(block["source"])
            case "document":
                _leave_out_citations(block)
                yield from (block["title"].text(""), block["context"].text(""))
                yield from self._document(block["source"])
            case "search_result":
                _leave_out_citations(block)
                yield from (block["title"].text(""), block["source"].text(""))
                yield from self._parts(block["content"])
            case "tool_reference":
                self.tools.load(block["tool_name"])
                yield f"The tool {block['tool_name'].text()} is now available."
            case _:
                yield unknown_part(block, "blocks")

    def _document(self, source: JsonField) -> Iterator[Part]:
        match source["type"].text():
            case "text":
                yield source["data"].text()
            case "content":
                yield from self._parts(source["content"])
            case _:
                reason = "a document must be text; PDFs and files cannot be served"
                yield Unreadable("document", source.invalid(reason))


def _thinking_turns_kept_by(edit: JsonField) -> int | None:
    """Return how many turns keep their reasoning after a context edit. None means all."""
    if not edit["type"].text().startswith("clear_thinking"):
        edit.left_out.add(edit["type"].text())
        return None
    keep = edit["keep"]
    keeps_all = keep.value == "all" or keep["type"].value == "all"
    return None if keeps_all else max(keep["value"].integer(1), 0)


def _blocks(content: JsonField) -> list[JsonField]:
    return [
        b.with_value({"type": "text", "text": b.value}) if isinstance(b.value, str) else b
        for b in ([content] if isinstance(content.value, str) else content)
    ]


def _without_billing(part: Part) -> Part:
    is_billing = isinstance(part, str) and part.startswith(_BILLING_LINE)
    return str(part).partition("\n")[2] if is_billing else part


def _leave_out_citations(block: JsonField) -> None:
    if block["citations"]["enabled"].flag():
        block.left_out.add("citations")


def _image(source: JsonField) -> Image | Unreadable:
    if source["type"].text() == "url":
        return image_at(source["url"])
    if source["type"].text() != "base64":
        reason = "an image must be sent as 'base64'; boxes fetch no address"
        return Unreadable(IMAGES, source["type"].invalid(reason))
    media_type = source["media_type"].one_of(*_IMAGE_TYPES)
    return Image(f"data:{media_type};base64,{source['data'].text()}")
