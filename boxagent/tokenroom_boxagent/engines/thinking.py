"""The ways in which engines that speak OpenAI's API are told whether to think, and how hard."""

from collections.abc import Callable
from typing import Any

Body = dict[str, Any]
Switch = Callable[[Body, str], Body]
"""Adds an effort to a request's body."""

COMMON_LEVELS = ("low", "medium", "high")
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_LARGEST_BUDGET = 32000


def by_effort(body: Body, effort: str) -> Body:
    return body | {"reasoning_effort": effort}


def by_template(body: Body, effort: str) -> Body:
    """Templates read one of two switches, and some a level. They ignore what they do not read."""
    on = effort != "none"
    variables: Body = {"enable_thinking": on, "thinking": on}
    return body | {"chat_template_kwargs": by_effort(variables, effort) if on else variables}


def by_template_and_effort(body: Body, effort: str) -> Body:
    """For gpt-oss these engines use no template, and older releases know only three levels."""
    body = by_template(body, effort)
    return by_effort(body, effort) if effort in COMMON_LEVELS else body


def by_template_and_flag(body: Body, effort: str) -> Body:
    """Lemonade has its own switch, but not every model obeys that one."""
    return by_flag("enable_thinking")(by_template(body, effort), effort)


def by_flag(name: str) -> Switch:
    return lambda body, effort: body | {name: effort != "none"}


def by_budget(body: Body, effort: str) -> Body:
    """Anthropic wants a budget within the output limit, and then takes no sampling values."""
    budget = _BUDGETS.get(effort, _LARGEST_BUDGET)
    budget = min(budget, body.get("max_tokens", 2 * budget) // 2)
    if effort == "none" or budget < _BUDGETS["minimal"]:
        return body
    kept = {name: body[name] for name in body if name not in ("temperature", "top_p", "top_k")}
    return kept | {"thinking": {"type": "enabled", "budget_tokens": budget}}
