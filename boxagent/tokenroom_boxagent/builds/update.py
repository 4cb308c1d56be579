"""Carries out the operator's order to update or roll back a box's build."""

from collections.abc import Awaitable, Callable

from tokenroom_boxagent.builds.search import BuildSearch, UsableBuild
from tokenroom_boxagent.builds.selector import BuildSelector
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.commands import EngineOrder
from tokenroom_protocol.errors import BadRequestError, ModelError, SetupError, TokenroomError

Move = Callable[[UsableBuild, BuildSearch], Awaitable[None]]
"""Moves the running cards to a build and adopts it. If it raises, they are back where they were."""


class BusyError(BadRequestError):
    def __init__(self, what: str) -> None:
        super().__init__(f"Another command is changing {what}. Wait for it to end.")


async def change_build(
    builds: BuildSelector, order: EngineOrder, move: Move, progress: Progress
) -> str:
    """Tries the builds of the wanted release, the best first, until the cards answer on one."""
    if own := await builds.own_build():
        raise BadRequestError(
            f"This box runs {own.build.program}, which tokenroom did not install. Update it "
            "yourself, or take it off PATH and unset TOKENROOM_LLAMA_SERVER."
        )
    search, is_update = builds.new_search(progress), order.action == "update"
    before = builds.current.build if builds.current else None
    stays = f" The box stays on {before.title}." if before else ""
    try:
        channel = await _channel_for(builds, order, search)
    except SetupError as error:
        raise BadRequestError(f"There is no update: {error.message}.{stays}") from None
    was_tried = False
    async for usable in builds.offers(channel, search, is_update=is_update):
        build = usable.build
        if build == before:
            return " ".join([f"The box already runs {build.title}.", *search.passed_over])
        try:
            await move(usable, search)
        except BusyError:
            raise
        except TokenroomError as error:
            was_tried = True
            search.fail(build, error.message)
        else:
            way_back = " `tokenroom engine rollback` undoes that." if builds.previous else ""
            return " ".join([f"The box now runs {build.title}.{way_back}", *search.passed_over])
    await builds.discard_if_unused(channel)
    reasons = " ".join(search.passed_over) or f"{channel} is no longer in the cache."
    if was_tried:
        raise ModelError(f"The {order.action} was undone. {reasons}{stays}")
    raise BadRequestError(f"The {order.action} failed. {reasons}{stays}")


async def _channel_for(builds: BuildSelector, order: EngineOrder, search: BuildSearch) -> str:
    if order.action == "update":
        if not builds.variants_for_update:
            raise SetupError("llama.cpp's own CUDA builds need a newer NVIDIA driver")
        return order.tag or await search.newest_tag(builds.variants_for_update)
    if not builds.previous:
        raise BadRequestError("This box has no earlier build to go back to.")
    return builds.previous
