"""Decides from the engine's estimates whether a model fits, and with which context."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenroom_boxagent.managed.estimate import Estimate

CTX_STEP = 256  # llama-server rounds a context up to this
_LEAST_DEFAULT_CTX = 4096
_MOST_GUESSES = 8

Measure = Callable[[int], Estimate]
"""Gives the estimate for a context."""


@dataclass(frozen=True)
class FreeMemory:
    """The free memory of one kind, and how much of it must stay free."""

    free_bytes: int
    spare_bytes: int

    def excess(self, needed_bytes: int) -> int:
        return needed_bytes + self.spare_bytes - self.free_bytes


@dataclass(frozen=True)
class Budget:
    """None means that this memory is unknown, or plays no part. It never blocks a load."""

    gpu: FreeMemory | None = None
    ram: FreeMemory | None = None

    def excess(self, estimate: Estimate) -> int:
        """By how many bytes the tighter memory is overdrawn. Up to 0, it fits."""
        pairs = (self.gpu, estimate.gpu_bytes), (self.ram, estimate.ram_bytes)
        return max((room.excess(needed) for room, needed in pairs if room), default=0)


@dataclass(frozen=True)
class Fit:
    budget: Budget
    ctx: int
    """The wanted context, or else the one that the model would get."""
    estimate: Estimate
    largest_ctx: int
    """The largest context that fits, up to the one that was tried first. 0 if none does."""

    @property
    def fits(self) -> bool:
        return self.budget.excess(self.estimate) <= 0

    @property
    def spilled_share(self) -> float:
        """Roughly how much of the model the engine must move from the GPU to the CPU."""
        room, needed = self.budget.gpu, self.estimate.gpu_bytes
        return min(max(room.excess(needed) / needed, 0), 1) if room and needed else 0

    @property
    def shortfall(self) -> str:
        """Why it does not fit, and which context would."""
        gpu, ram, estimate = self.budget.gpu, self.budget.ram, self.estimate
        if gpu and gpu.excess(estimate.gpu_bytes) > 0:
            room, needed, holder = gpu, estimate.gpu_bytes, "the card"
        else:
            assert ram is not None
            room, needed, holder = ram, estimate.ram_bytes, "the RAM"
        fix = "No context would fit: choose a smaller quant"
        fix += " or a group of cards" if room is gpu else ""
        if self.largest_ctx:
            fix = f"A context of {self.largest_ctx} would fit: pass --ctx {self.largest_ctx}"
        return (
            f"With a context of {self.ctx} it needs {needed / 1e9:.1f} GB and "
            f"{room.spare_bytes / 1e9:.1f} GB to spare, but {holder} has "
            f"{room.free_bytes / 1e9:.1f} GB free. {fix}."
        )


def judge(measure: Measure, budget: Budget, wanted_ctx: int | None, trained_ctx: int) -> Fit:
    """Without a wanted context, a model gets its trained one, or as much of it as fits."""
    ctx = wanted_ctx or trained_ctx or _LEAST_DEFAULT_CTX
    largest = largest_ctx(measure, budget, ctx)
    if not wanted_ctx and largest < ctx:
        # In RAM it takes half of what would fit, and leaves the rest to the machine's other work.
        share = largest if budget.gpu else largest // 2 // CTX_STEP * CTX_STEP
        ctx = max(share, min(ctx, _LEAST_DEFAULT_CTX))
    return Fit(budget, ctx, measure(ctx), largest)


def largest_ctx(measure: Measure, budget: Budget, most: int) -> int:
    """Memory grows almost in a line with the context, so interpolating finds it in a few tries."""

    def excess(ctx: int) -> int:
        return budget.excess(measure(ctx))

    if excess(most) <= 0:
        return most
    fitting, too_large = CTX_STEP, most
    if most <= CTX_STEP or excess(fitting) > 0:
        return 0
    for attempt in range(_MOST_GUESSES):
        if too_large - fitting <= CTX_STEP:
            break
        share = -excess(fitting) / (excess(too_large) - excess(fitting))
        share = 0.5 if attempt % 3 == 2 else share  # sliding windows bend the line
        guess = fitting + max(int(share * (too_large - fitting)) // CTX_STEP, 1) * CTX_STEP
        fitting, too_large = (guess, too_large) if excess(guess) <= 0 else (fitting, guess)
    return fitting
