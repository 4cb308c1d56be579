"""Works out what a job needs from a card, given what its model's cards have to offer."""

from dataclasses import dataclass

from tokenroom_bridge.boxes.roster import Model
from tokenroom_bridge.jobs.request import Request


@dataclass(slots=True)
class Needs:
    """What a card must have for one job.

    A capability or a context that no card could ever offer is dropped. The job then goes to the
    nearest match, whose box may do without it, or shows that our estimate was too high.
    """

    capabilities: frozenset[str] = frozenset()
    ctx: int = 0
    """The smallest context, among those on offer, that should hold prompt and answer."""
    min_ctx: int = 0
    """Set once an engine has refused the prompt as too long. Unlike `ctx`, it is no estimate."""
    prompt_tokens: float = 0
    output_tokens: float = 0
    whole_pool: bool = False
    """Set once the job has run out of a shared context. It then runs alone."""
    capable_card_seen: bool = False
    features_seen: bool = False
    """Whether any card has had all of the job's features."""
    largest_ctx_seen: int = 0

    def update(self, request: Request, model: Model, written_tokens: int) -> None:
        demand, offers = request.demand, [o for o in model.offers if request.features <= o.features]
        self.features_seen |= bool(offers)
        stats, limit = model.stats, demand.max_tokens or -1
        self.prompt_tokens = demand.prompt_tokens * stats.tokens_per_estimate + written_tokens
        whole_output = min(stats.output, limit) if limit > 0 else stats.output
        self.output_tokens = max(whole_output - written_tokens, 0)

        wanted, offered = demand.capabilities, [offer.capabilities for offer in offers]
        # Once a card could do it, losing that card is an outage and not the client's mistake.
        self.capable_card_seen |= any(known is not None and wanted <= known for known in offered)
        self.capabilities = wanted if self.capable_card_seen or None in offered else frozenset()
        sizes = [
            offer.ctx
            for offer in offers
            if offer.capabilities is None or self.capabilities <= offer.capabilities
        ]
        tokens = demand.context_tokens * stats.tokens_per_estimate + written_tokens
        tokens += self.output_tokens
        largest = max(sizes, default=0)
        self.ctx = min((ctx for ctx in sizes if ctx >= tokens), default=largest)
        self.largest_ctx_seen = max(self.largest_ctx_seen, largest)
