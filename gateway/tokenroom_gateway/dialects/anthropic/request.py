"""Reads a Messages request into a ChatRequest."""

from collections.abc import Iterator

from tokenroom_gateway.dialects import options
from tokenroom_gateway.dialects.anthropic.signature import thinking_in
from tokenroom_gateway.dialects.anthropic.tools import MessageTools
from tokenroom_gateway.dialects.conversation import Conversation, Image, Part
from tokenroom_gateway.dialects.tools import earlier_call
from tokenroom_gateway.json_fields import Json, JsonField, Unsupported
from tokenroom_protocol.work.chat import ChatRequest

_UNSUPPORTED: Unsupported = {
    "container": (),
    "mcp_servers": ([],),
    "compaction": (),
    "thread": (),
    "resumption": (),
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
# Claude Code's first system block. It differs on each turn, which would void the prompt cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def read_request(body: JsonField) -> ChatRequest:
    body.refuse(_UNSUPPORTED)
    body["output_config"].refuse({"task_budget": ()})
    history = _History(body)
    return options.chat_request(
        body.pick("model", "stream", "max_tokens", "temperature", "top_p", "top_k")
        | history.tools.fields_for(body["tool_choice"])
        | {
            "messages": history.conversation.messages(body["messages"]),
            "stop": body["stop_sequences"],
            "response_format": _format(body["output_config"]["format"] or body["output_format"]),
            "reasoning_effort": _effort(body["thinking"], history.effort),
        }
    )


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
        for edit in body["context_management"]["edits"]:
            self._apply_context_edit(edit)

    def _read_turn(self, role: str, content: JsonField) -> None:
        conversation, parts, blocks = self.conversation, list[Part](), _blocks(content)
        for block in blocks:
            match role, block["type"].text():
                case "assistant", "thinking":
                    hidden = thinking_in(block["signature"].text(""))
                    conversation.add_reasoning(block["thinking"].text("") or hidden)
                case "assistant", "redacted_thinking":
                    pass  # only Anthropic can read it
                case "assistant", "tool_use":
                    arguments = JsonField(block["input"].mapping() if block["input"] else {})
                    call = earlier_call(block["id"].text(), block["name"], arguments)
                    conversation.add_call(call)
                case "user", "tool_result":
                    failed: list[Part] = ["Error:"] if block["is_error"].flag() else []
                    result = failed + list(self._parts(block["content"]))
                    conversation.add_result(block["tool_use_id"].text(), result)
                case "system", "tool_addition" | "tool_removal":
                    self.tools.change(block)
                case _:
                    parts += self._block_parts(block)
        if parts or not blocks:
            conversation.add_message(role, parts)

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
                block["citations"].refuse({"enabled": (False,)})
                yield from (block["title"].text(""), block["context"].text(""))
                yield from self._document(block["source"])
            case "search_result":
                block["citations"].refuse({"enabled": (False,)})
                yield from (block["title"].text(""), block["source"].text(""))
                yield from self._parts(block["content"])
            case "tool_reference":
                self.tools.load(block["tool_name"])
                yield f"The tool {block['tool_name'].text()} is now available."
            case _:
                raise block.unsupported_type("blocks")

    def _document(self, source: JsonField) -> Iterator[Part]:
        match source["type"].text():
            case "text":
                yield source["data"].text()
            case "content":
                yield from self._parts(source["content"])
            case _:
                raise source.invalid("a document must be text; PDFs and files cannot be served")

    def _apply_context_edit(self, edit: JsonField) -> None:
        if not edit["type"].text().startswith("clear_thinking"):
            raise edit.unsupported_type("edits")
        keep = edit["keep"]
        if keep.value != "all" and keep["type"].value != "all":
            self.conversation.drop_reasoning(max(keep["value"].integer(1), 0))


def _blocks(content: JsonField) -> list[JsonField]:
    return [
        JsonField({"type": "text", "text": b.value}, b.path) if isinstance(b.value, str) else b
        for b in ([content] if isinstance(content.value, str) else content)
    ]


def _without_billing(part: Part) -> Part:
    is_billing = isinstance(part, str) and part.startswith(_BILLING_LINE)
    return str(part).partition("\n")[2] if is_billing else part


def _image(source: JsonField) -> Image:
    if source["type"].text() != "base64":
        raise source["type"].invalid("an image must be sent as 'base64'; boxes fetch no address")
    return Image(
        f"data:{source['media_type'].one_of(*_IMAGE_TYPES)};base64,{source['data'].text()}"
    )
