"""Decides from the engine's estimates whether a model fits, and with which context."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenroom_protocol.errors import BadRequestError

CTX_STEP = 256  # llama-server rounds a context up to this
LEAST_DEFAULT_CTX = 4096
_MOST_GUESSES = 8


class WillNotFitError(BadRequestError):
    """A model is refused because the card or the RAM has too little memory."""


@dataclass(frozen=True)
class Estimate:
    gpu_bytes: int = 0
    """Over all the GPUs of its group."""
    ram_bytes: int = 0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.gpu_bytes + other.gpu_bytes, self.ram_bytes + other.ram_bytes)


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
    """The memory that a model must fit into. Memory that is unknown or not used is None."""

    gpu: FreeMemory | None = None
    ram: FreeMemory | None = None

    def excess(self, estimate: Estimate) -> int:
        """Return by how many bytes the tighter memory is too small. At 0 or less, it fits."""
        pairs = (self.gpu, estimate.gpu_bytes), (self.ram, estimate.ram_bytes)
        return max((memory.excess(needed) for memory, needed in pairs if memory), default=0)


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
        memory, needed = self.budget.gpu, self.estimate.gpu_bytes
        return min(max(memory.excess(needed) / needed, 0), 1) if memory and needed else 0

    @property
    def shortfall(self) -> str:
        """Why it does not fit, and which context would."""
        gpu, ram, estimate = self.budget.gpu, self.budget.ram, self.estimate
        if gpu and gpu.excess(estimate.gpu_bytes) > 0:
            memory, needed, holder = gpu, estimate.gpu_bytes, "the card"
        else:
            assert ram is not None
            memory, needed, holder = ram, estimate.ram_bytes, "the RAM"
        fix = "No context would fit: choose a smaller quant"
        fix += " or a group of cards" if memory is gpu else ""
        if self.largest_ctx:
            fix = f"A context of {self.largest_ctx} would fit: pass --ctx {self.largest_ctx}"
        return (
            f"With a context of {self.ctx} it needs {needed / 1e9:.1f} GB and "
            f"{memory.spare_bytes / 1e9:.1f} GB to spare, but {holder} has "
            f"{memory.free_bytes / 1e9:.1f} GB free. {fix}."
        )


def choose_ctx(measure: Measure, budget: Budget, wanted_ctx: int | None, trained_ctx: int) -> Fit:
    """Check the wanted context. Without one, choose the trained one, or as much of it as fits."""
    ctx = wanted_ctx or trained_ctx or LEAST_DEFAULT_CTX
    largest = largest_ctx(measure, budget, ctx)
    if not wanted_ctx and largest < ctx:
        # In RAM it takes half of what would fit, and leaves the rest to the machine's other work.
        share = largest if budget.gpu else largest // 2 // CTX_STEP * CTX_STEP
        ctx = max(share, min(ctx, LEAST_DEFAULT_CTX))
    return Fit(budget, ctx, measure(ctx), largest)


def largest_ctx(measure: Measure, budget: Budget, most: int) -> int:
    """Find the largest context that fits, by interpolation: memory grows almost linearly."""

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
