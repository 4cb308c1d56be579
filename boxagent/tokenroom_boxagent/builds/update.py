"""Carries out the operator's order to update or roll back a box's build."""

from collections.abc import Awaitable, Callable

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.builds.search import BuildSearch
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.builds.variants import Variant, conda_variants_for, variants_for
from tokenroom_boxagent.hardware.machine import Machine
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.commands import EngineOrder
from tokenroom_protocol.errors import BadRequestError, ModelError, SetupError, TokenroomError

Move = Callable[[Build, BuildSearch], Awaitable[None]]
"""Moves the running engines to a build and adopts it. Before it raises, it moves them back."""


class BusyError(BadRequestError):
    def __init__(self, what: str) -> None:
        super().__init__(f"Another command is changing {what}. Wait for it to end.")


async def change_build(
    builds: BuildSelector, order: EngineOrder, move: Move, progress: Progress
) -> str:
    """Try the builds of the wanted release, the best first, until the cards answer on one."""
    if own := await builds.own_build():
        raise BadRequestError(
            f"This box runs {own.program}, which tokenroom did not install. Update it "
            "yourself, or take it off PATH and unset TOKENROOM_LLAMA_SERVER."
        )
    search = builds.new_search(progress)
    before = builds.current
    stays = f" The box stays on {before.title}." if before else ""
    if order.action == "update":
        machine = search.hardware.machine
        try:
            variants = _variants_for_update(machine, before)
            channel = order.tag or await search.releases.newest(machine, variants)
        except SetupError as error:
            raise BadRequestError(f"There is no update: {error.message}.{stays}") from None
        offers = search.in_channel(channel, variants, {}, fetch=True)
    elif channel := builds.state.previous:
        offers = search.in_channel(channel, list(Variant), builds.state.failed, fetch=False)
    else:
        raise BadRequestError("This box has no earlier build to go back to.")
    was_tried = False
    async for build in offers:
        if build == before:
            return " ".join([f"The box already runs {build.title}.", *search.passed_over])
        try:
            await move(build, search)
        except BusyError:
            raise
        except TokenroomError as error:
            was_tried = True
            search.fail(build, error.message)
        else:
            way_back = " `tokenroom engine rollback` undoes that." if builds.state.previous else ""
            return " ".join([f"The box now runs {build.title}.{way_back}", *search.passed_over])
    await builds.discard_if_unused(channel)
    reasons = " ".join(search.passed_over) or f"{channel} is no longer in the cache."
    if was_tried:
        raise ModelError(f"The {order.action} was undone. {reasons}{stays}")
    raise BadRequestError(f"The {order.action} failed. {reasons}{stays}")


def _variants_for_update(machine: Machine, present: Build | None) -> list[Variant]:
    """Return the variants that are no slower than the present one, if that suits the cards."""
    best = max(variant.rank for variant in variants_for(machine) + conda_variants_for(machine))
    least = min(present.variant.rank, best) if present and present.variant else 0
    if variants := [variant for variant in variants_for(machine) if variant.rank >= least]:
        return variants
    raise SetupError("llama.cpp's own CUDA builds need a newer NVIDIA driver")
