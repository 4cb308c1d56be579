"""Words the error for a job whose only cards are paused, yielded, or on a box that did not wake."""

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.jobs.job import Job
from tokenroom_protocol import errors
from tokenroom_protocol.cards import Rest
from tokenroom_protocol.errors import BoxOfflineError, TokenroomError


def resting_error(job: Job, roster: Roster) -> TokenroomError | None:
    """Return that error, or None if no such card has the job's model."""
    broke_off = "The answer broke off, and no other card can continue it. " * bool(
        job.text.next_seq
    )
    for box in roster.sleeping.values():
        if box.fault and box.rests_until is not None and box.has(job.model):
            return BoxOfflineError(broke_off + box.fault)
    if not (given_back := roster.given_back(job.model)):
        return None
    node, rest = min(given_back.items())
    why = f"The box {node!r} is paused. `tokenroom resume` brings it back."
    if rest == Rest.YIELDED:
        why = f"The box {node!r} has left its card to another program, until that is done."
    if broke_off:
        return BoxOfflineError(broke_off + why)
    loaded = [info.model for info in roster.listing() if info.model != job.model and not info.rest]
    return errors.model_paused(job.model, why, loaded, sorted(given_back))
