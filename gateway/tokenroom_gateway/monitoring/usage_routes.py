"""The routes /v1/usage and /v1/savings, which report usage and what it would cost elsewhere."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenroom_gateway.caller import caller_of
from tokenroom_gateway.json_fields import Json
from tokenroom_gateway.monitoring.energy_recorder import EnergyRecorder
from tokenroom_gateway.monitoring.prices import Prices
from tokenroom_gateway.monitoring.usage_file import COUNTS
from tokenroom_gateway.monitoring.usage_recorder import UsageRecorder
from tokenroom_gateway.reply import json_response
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.limits import Limits

_DEFAULT_DAYS = 30
_ASSUMED_NOTE = (
    "Prices marked as assumed are round figures, not any vendor's. Set TOKENROOM_PRICES."
)
_ENERGY_NOTE = (
    "An estimate from samples of the GPUs' power, idle time included. It covers the whole room, "
    "and leaves out the rest of each machine, and cards that are paused or yielded."
)
_JOULES_PER_KWH = 3.6e6


def usage_routes(
    recorder: UsageRecorder, energy: EnergyRecorder, prices: Prices, limits: Limits
) -> list[Route]:
    async def usage(request: Request) -> Response:
        days = _days(request, limits) or min(_DEFAULT_DAYS, limits.usage_days)
        since = _first_day(days)
        usage_rows, warning = await recorder.read(since, caller_of(request).limited_key)
        rows = [
            {"day": day, "model": model, "key": key} | _summed([counts])
            for (day, model, key), counts in sorted(usage_rows.items())
        ]
        span = {"from": since, "to": _first_day(1), "days": days}
        total = _summed(usage_rows.values())
        used = await _energy_used(request, energy, since, by_day=True)
        return json_response(span | {"rows": rows, "total": total, "warning": warning} | used)

    async def savings(request: Request) -> Response:
        since = _first_day(days) if (days := _days(request, limits)) else ""
        key = caller_of(request).limited_key
        usage_rows, warning = await recorder.read(since, key, by_model=True)
        by_model: dict[str, list[list[int]]] = {}
        for (_, model, _), counts in usage_rows.items():
            by_model.setdefault(model, []).append(counts)
        rows, cost, assumed = [], 0.0, prices.of("*").assumed and not usage_rows
        for model in sorted(by_model):
            sums, price = _summed(by_model[model]), prices.of(model)
            if sums["prompt_tokens"] or sums["completion_tokens"]:
                own = price.cost(sums["prompt_tokens"], sums["completion_tokens"])
                cost, assumed = cost + own, assumed or price.assumed
                rows.append({"model": model, **sums, "price": asdict(price), "cost": round(own, 9)})
        return json_response(
            {
                "from": since or min((day for day, _, _ in usage_rows), default=_first_day(1)),
                "to": _first_day(1),
                "cost": round(cost, 9),
                "currency": prices.currency,
                "price_unit": "per million tokens",
                "price": asdict(prices.of("*")),
                "note": _ASSUMED_NOTE if assumed else None,
                **_summed(usage_rows.values()),
                "models": rows,
                "warning": warning,
                **await _energy_used(request, energy, since, by_day=False),
            }
        )

    return [Route("/v1/usage", usage), Route("/v1/savings", savings)]


async def _energy_used(
    request: Request, energy: EnergyRecorder, since: str, *, by_day: bool
) -> Json:
    """Return the field `energy`, if there is any. A limited key may not see the boxes."""
    if caller_of(request).limited_key is not None:
        return {}
    rows, warning = await energy.read(since)
    if not (rows or warning):
        return {}
    by_node = Counter[str]()
    for row in rows:
        by_node[row.node] += row.joules
    used: Json = {
        "kwh": _kwh(by_node.total()),
        "estimate": True,
        "note": _ENERGY_NOTE,
        "from": rows[0].day if rows else None,
        "boxes": [{"node": node, "kwh": _kwh(joules)} for node, joules in sorted(by_node.items())],
        "warning": warning,
    }
    if by_day:
        used["rows"] = [{"day": day, "node": node, "kwh": _kwh(own)} for day, node, own in rows]
    return {"energy": used}


def _kwh(joules: int) -> float:
    return round(joules / _JOULES_PER_KWH, 6)


def _days(request: Request, limits: Limits) -> int | None:
    if (text := request.query_params.get("days")) is None:
        return None
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= limits.usage_days):
        raise BadRequestError(
            f"`days` should be a whole number from 1 to {limits.usage_days} (limit usage_days).",
            {"param": "days"},
        )
    return int(text)


def _first_day(days: int) -> str:
    """Return the first day of a span that ends today."""
    return (datetime.now(UTC).date() - timedelta(days=days - 1)).isoformat()


def _summed(rows: Iterable[list[int]]) -> dict[str, int]:
    columns = zip([0] * len(COUNTS), *rows, strict=True)
    return dict(zip(COUNTS, map(sum, columns), strict=True))
