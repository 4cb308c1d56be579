"""Puts a request's `reasoning_effort` into the fields that each OpenAI-style engine reads."""

from collections.abc import Callable

from tokenroom_boxagent.engines.rewording import Body, without

SetThinking = Callable[[Body, str], Body]
"""Returns a request's body with an effort added."""

COMMON_EFFORTS = ("low", "medium", "high")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_LARGEST_BUDGET = 32000


def by_effort(body: Body, effort: str) -> Body:
    return body | {"reasoning_effort": effort}


def by_template(body: Body, effort: str) -> Body:
    """Set every variable that some chat template reads. A template ignores the others."""
    on = effort != "none"
    variables: Body = {"enable_thinking": on, "thinking": on}
    return body | {"chat_template_kwargs": by_effort(variables, effort) if on else variables}


def by_template_and_effort(body: Body, effort: str) -> Body:
    """Also set `reasoning_effort`, as gpt-oss gets no template. Old releases know three values."""
    body = by_template(body, effort)
    return by_effort(body, effort) if effort in COMMON_EFFORTS else body


def by_template_and_flag(body: Body, effort: str) -> Body:
    """Set Lemonade's own flag, and the template's too, since not every model obeys the flag."""
    return by_flag("enable_thinking")(by_template(body, effort), effort)


def by_flag(name: str) -> SetThinking:
    return lambda body, effort: body | {name: effort != "none"}


def by_budget(body: Body, effort: str) -> Body:
    """Give Anthropic a budget within the output limit. It then takes no sampling values."""
    budget = _BUDGETS.get(effort, _LARGEST_BUDGET)
    budget = min(budget, body.get("max_tokens", 2 * budget) // 2)
    if effort == "none" or budget < _BUDGETS["minimal"]:
        return body
    thinking = {"type": "enabled", "budget_tokens": budget}
    return without(body, "temperature", "top_p", "top_k") | {"thinking": thinking}
