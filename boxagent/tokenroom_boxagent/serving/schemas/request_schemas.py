"""The schemas of one request: what its engine is sent for each, and whether an answer fits them."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import orjson

from tokenroom_boxagent.cards.card import Card
from tokenroom_boxagent.engines.ollama import Ollama
from tokenroom_boxagent.engines.openai import OpenAIEngine
from tokenroom_boxagent.output.json_path import at
from tokenroom_boxagent.serving.recent_results import RecentResults
from tokenroom_boxagent.serving.schemas import workers
from tokenroom_protocol.errors import BadRequestError, ModelError
from tokenroom_protocol.limits import MIB
from tokenroom_protocol.work.chat import ChatRequest, FunctionCall, Tool
from tokenroom_protocol.work.generation import Generation, ResponseFormat

_Request = TypeVar("_Request", bound=Generation[Any])

_LLAMA_KINDS = ("llamacpp", "lmstudio", "lemonade", "nexa")
_BATCH = 200  # schemas in one job, which has one budget of CPU time


@dataclass(frozen=True)
class _Rewritten:
    for_grammar: dict[str, Any] | None
    """None if the grammar takes the schema as it is."""
    has_unknown_refs: bool
    has_value_rules: bool


# Agents send the same tools on every turn.
_rewritten = RecentResults[_Rewritten](8 * MIB)


@dataclass
class _Entry:
    """The schema of the answer, or of one tool."""

    schema: Any
    tool: Tool | None = None
    number: int = 0
    rewritten = _Rewritten(None, has_unknown_refs=False, has_value_rules=False)

    def task(self, most_nodes: int) -> dict[str, Any]:
        return {"schema": self.schema, "most_nodes": most_nodes, "is_tool": self.tool is not None}

    def refusal(self, reason: str) -> BadRequestError:
        if self.tool is None:
            message = f"The schema in `response_format` {reason}"
            return BadRequestError(message, {"param": "response_format"})
        message = f"The schema of the tool {self.tool.function.name!r} {reason}"
        return BadRequestError(message, {"param": f"tools[{self.number}].function.parameters"})


def uses_llama_grammar(card: Card) -> bool:
    """Return whether the card's engine enforces schemas with llama.cpp's grammars."""
    engine = card.engine if card.engine_model.features else None  # it has both once it is warm
    if isinstance(engine, OpenAIEngine) and engine.kind.key in _LLAMA_KINDS:
        return True
    return isinstance(engine, Ollama) or "grammar" in card.engine_model.features


class RequestSchemas:
    def __init__(self, request: Generation[Any], card: Card) -> None:
        self._most_nodes = card.limits.schema_nodes
        self._is_llama = uses_llama_grammar(card)
        form = request.response_format if request.wants_json else None
        schema = at(form and form.json_schema, "schema")
        self._answer = None if schema is None else _Entry(schema)
        tools = request.tools or () if isinstance(request, ChatRequest) else ()
        self._tools = [_Entry(t.function.parameters, t, number) for number, t in enumerate(tools)]

    @classmethod
    async def of(cls, request: Generation[Any], card: Card) -> Self:
        """Read the request's schemas. One that cannot be used is a BadRequestError."""
        schemas = cls(request, card)
        await schemas._rewrite(narrow=False)
        return schemas

    async def narrow(self) -> None:
        """From now on, let the grammar offer a choice of numbers where it cannot bound them."""
        await self._rewrite(narrow=True)

    @property
    def for_answer(self) -> Any:
        return self._answer and self._answer.schema

    def applied_to(self, request: _Request, *, simplify: bool = False) -> _Request:
        """Return the request for the engine. With `simplify`, any engine gets llama's form."""
        changes: dict[str, Any] = {}
        form = request.response_format
        if form and self._answer and (schema := self._replacement(self._answer, simplify)):
            fields = (form.json_schema or {}) | {"schema": schema}
            changes["response_format"] = ResponseFormat(type="json_schema", json_schema=fields)
        replacements = [self._replacement(entry, simplify) for entry in self._tools]
        if any(replacements):
            pairs = zip(self._tools, replacements, strict=True)
            changes["tools"] = [_with_parameters(entry.tool, schema) for entry, schema in pairs]
        return request.model_copy(update=changes) if changes else request

    async def fault_in_answer(self, text: str) -> str | None:
        return await self._check(self._answer, text) if self._answer else None

    async def fault_in_call(self, call: FunctionCall, *, is_forced: bool) -> str | None:
        """Check a call if it was promised to fit, or if its schema has rules that engines skip."""
        for entry in self._tools:
            if entry.schema and entry.tool and entry.tool.function.name == call.name:
                is_due = is_forced or entry.tool.function.strict or entry.rewritten.has_value_rules
                return await self._check(entry, call.arguments) if is_due else None
        return None

    @staticmethod
    def broken_answer(fault: str) -> ModelError:
        return ModelError(
            f"The model's answer breaks the schema in `response_format`: {fault}. The engine "
            "cannot enforce that rule, so state it in the prompt, or use another model."
        )

    def _replacement(self, entry: _Entry, simplify: bool) -> dict[str, Any] | None:
        # Another engine might fetch a reference that we could not resolve.
        is_needed = self._is_llama or simplify or entry.rewritten.has_unknown_refs
        return entry.rewritten.for_grammar if is_needed else None

    async def _rewrite(self, *, narrow: bool) -> None:
        unread = []
        for entry in [*filter(None, [self._answer]), *(e for e in self._tools if e.schema)]:
            key = orjson.dumps(entry.schema), entry.tool is None, self._most_nodes, narrow
            if known := _rewritten.get(key):
                entry.rewritten = known
            else:
                unread.append((entry, key))
        for start in range(0, len(unread), _BATCH):
            batch = unread[start : start + _BATCH]
            tasks = [entry.task(self._most_nodes) | {"narrow": narrow} for entry, _ in batch]
            try:
                replies = await workers.run(tasks)
            except workers.TooSlowError:
                largest, _ = max(batch, key=lambda pair: len(pair[1][0]))
                raise largest.refusal("takes too long to read. Simplify it.") from None
            for (entry, key), reply in zip(batch, replies, strict=True):
                if "error" in reply:
                    raise entry.refusal(reply["error"])
                entry.rewritten = _Rewritten(**reply)
                _rewritten.put(key, entry.rewritten, len(key[0]) + len(orjson.dumps(reply)))

    async def _check(self, entry: _Entry, text: str) -> str | None:
        try:
            (reply,) = await workers.run([entry.task(self._most_nodes) | {"text": text}])
        except workers.TooSlowError:
            reason = "takes too long to check. Simplify it, above all its patterns."
            raise entry.refusal(reason) from None
        if "error" in reply:
            raise entry.refusal(reply["error"])
        fault: str | None = reply["fault"]
        return fault


def _with_parameters(tool: Tool | None, schema: dict[str, Any] | None) -> Tool | None:
    if tool is None or schema is None:
        return tool
    function = tool.function.model_copy(update={"parameters": schema})
    return tool.model_copy(update={"function": function})
