"""Finds a way on for streams that another bridge began, and that no box has reported."""

from tokenroom_bridge.boxes.roster import Roster
from tokenroom_bridge.events import Action
from tokenroom_bridge.jobs.table import JobTable
from tokenroom_bridge.placement.eligibility import eligible_cards
from tokenroom_protocol.frames import Role
from tokenroom_protocol.messages import RecallJob


def settle(jobs: JobTable, roster: Roster, now: float) -> list[Action]:
    """Let each new orphan start if a card can continue it. Otherwise ask for its finished answer.

    That answer may be with the box that wrote it, or with the earlier bridge. The job waits for
    them until its `not_before`.
    """
    actions: list[Action] = []
    for job in jobs.pop_orphans():
        model, (client, request_id) = roster.model(job.model), job.request.key
        job.update_needs(model)
        if job.text.next_seq and eligible_cards(job, model):
            job.not_before = 0
        elif client is not None and job.not_before > now:
            actions.append(RecallJob(request_id=request_id, to=Role.BOXES, client=client))
    return actions
