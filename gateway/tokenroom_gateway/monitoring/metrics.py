"""Renders /metrics for Prometheus, from the request counters and a snapshot of the cluster."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tokenroom_gateway.monitoring.counters import (
    FIRST_TOKEN_BOUNDS_MS,
    OTHER_MODEL,
    RequestCounters,
)
from tokenroom_gateway.monitoring.snapshot import ClusterSnapshot
from tokenroom_protocol.cards import SLEEPING, CardState, Rest
from tokenroom_protocol.overview import BoxLoad, Overview

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_CARD = ("node", "gpu", "model")
_Samples = dict[tuple[str, ...], int]


@dataclass(eq=False)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def render(
    counters: RequestCounters, snapshot: ClusterSnapshot | None, *, saves_usage: bool
) -> bytes:
    is_up = snapshot is not None
    families = [
        *_of_requests(counters),
        _gauge("usage_saved", "0 while the usage file is at fault.", (), {(): saves_usage}),
        _gauge("cluster_up", "1 if the relay and a bridge answer.", (), {(): is_up}),
        *(_of_boxes(snapshot) if snapshot else ()),
        *(_of_bridge(snapshot.overview) if snapshot and snapshot.overview else ()),
    ]
    return generate_latest(_Collected(families))


def _of_requests(counters: RequestCounters) -> Iterator[Metric]:
    outcomes: _Samples = {}
    tokens: _Samples = {}
    waits = HistogramMetricFamily(
        "tokenroom_time_to_first_token_seconds",
        "From a request reaching the bridge to its first token.",
        labels=["model"],
    )
    bounds = [*(str(bound / 1000) for bound in FIRST_TOKEN_BOUNDS_MS), "+Inf"]
    for model, totals in counters.totals.items():
        outcomes |= {(model, outcome): count for outcome, count in totals.outcomes.items()}
        tokens[model, "prompt"] = totals.prompt_tokens
        tokens[model, "cached"] = totals.cached_tokens
        tokens[model, "completion"] = totals.completion_tokens
        buckets = list(zip(bounds, accumulate(totals.first_tokens), strict=True))
        waits.add_metric([model], buckets, totals.first_token_ms / 1000)
    refusals: _Samples = {(str(status),): count for status, count in counters.refusals.items()}
    meaning = "This gateway's requests for a model's work."
    yield _counter("requests", meaning, ("model", "outcome"), outcomes)
    yield _counter("refusals", "HTTP requests refused before that.", ("status",), refusals)
    yield _counter("tokens", "Cached tokens are part of the prompt.", ("model", "kind"), tokens)
    yield waits


def _of_boxes(snapshot: ClusterSnapshot) -> Iterator[Metric]:
    # A box that has restarted is listed twice for a while.
    by_node = {box.node: box for box in sorted(snapshot.boxes, key=lambda box: box.online)}
    gone = snapshot.overview.gone if snapshot.overview else []
    online: _Samples = {(box.node,): 0 for box in gone}
    # A rule such as `box_online == 0` must not fire for a sleeping box.
    online |= {(node,): box.online for node, box in by_node.items() if box.rest not in SLEEPING}
    ready: _Samples = {}
    degraded: _Samples = {}
    states = Counter[tuple[str, ...]]({(state,): 0 for state in [*CardState, *Rest, "offline"]})
    for node, box in by_node.items():
        for card in box.cards:
            state = card.shown_state if box.online or box.rest in SLEEPING else "offline"
            states[state,] += 1
            ready[node, card.gpu, card.model] = state == CardState.READY
            degraded[node, card.gpu, card.model] = bool(card.degraded)
    yield _gauge("box_online", "0 for an hour after the box was lost.", ("node",), online)
    yield _gauge("cards", "Cards by state.", ("state",), states)
    yield _gauge("card_ready", "1 if the card serves.", _CARD, ready)
    yield _gauge("card_degraded", "1 while it generates very slowly.", _CARD, degraded)
    yield from _of_rest([box for box in by_node.values() if box.online or box.rest in SLEEPING])


def _of_rest(boxes: list[BoxLoad]) -> Iterator[Metric]:
    reasons = (Rest.PAUSED, *SLEEPING)
    resting: _Samples = {(box.node, why): box.rest == why for box in boxes for why in reasons}
    cards = {(box.node, card.gpu, card.model): card for box in boxes for card in box.cards}
    rests: _Samples = {
        (*labels, card.shown_state): 1
        for labels, card in cards.items()
        if card.shown_state in list(Rest)
    }
    hosted: _Samples = {(*labels, card.hosted): 1 for labels, card in cards.items() if card.hosted}
    yield _gauge("box_resting", "1 while it rests for that reason.", ("node", "reason"), resting)
    yield _gauge("card_resting", "1 while it rests for that reason.", (*_CARD, "reason"), rests)
    yield _gauge("card_hosted", "1 if its requests leave the house.", (*_CARD, "vendor"), hosted)


def _of_sleepers(overview: Overview) -> Iterator[Metric]:
    wakers: _Samples = {(box.node,): box.neighbours for box in overview.asleep}
    failed: _Samples = {(box.node,): bool(box.fault) for box in overview.asleep}
    yield _gauge("box_wake_neighbours", "Those online that could wake it.", ("node",), wakers)
    yield _gauge("box_wake_failed", "1 if it did not wake when it was needed.", ("node",), failed)


def _of_bridge(overview: Overview) -> Iterator[Metric]:
    cards = {(b.node, c.gpu, c.model): c for b in overview.boxes if b.online for c in b.cards}
    running: _Samples = {labels: card.running for labels, card in cards.items()}
    slots: _Samples = {labels: card.slots for labels, card in cards.items()}
    # Clients choose the names in the queue, so those of no card share one label.
    waiting = Counter[tuple[str, ...]](
        {(c.model,): 0 for b in (*overview.boxes, *overview.asleep) for c in b.cards}
    )
    for model, count in overview.waiting.items():
        waiting[(model,) if (model,) in waiting else (OTHER_MODEL,)] += count
    yield _gauge("card_running_requests", "Requests on the card.", _CARD, running)
    yield _gauge("card_slots", "Requests that it serves at once; 0 if unknown.", _CARD, slots)
    yield _gauge("queued_requests", "Requests waiting at the bridge.", ("model",), waiting)
    yield _gauge("standby_bridges", "Bridges ready to take over.", (), {(): overview.standbys})
    yield _counter("failovers", "Since the active bridge started.", (), {(): overview.failovers})
    yield from _of_sleepers(overview)
    joules: _Samples = {(b.node,): b.energy.joules for b in overview.boxes if b.online and b.energy}
    meaning = "An estimate from samples of its GPUs' power, since the box started."
    yield _counter("gpu_energy_estimated_joules", meaning, ("node",), joules)


def _gauge(name: str, meaning: str, labels: tuple[str, ...], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"tokenroom_{name}", meaning, labels=labels), samples)


def _counter(name: str, meaning: str, labels: tuple[str, ...], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"tokenroom_{name}", meaning, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: _Samples) -> Metric:
    for values, number in samples.items():
        family.add_metric(values, number)
    return family
