"""Moves jobs between bridges: a standby's copies of requests, and the jobs that boxes hold."""

from tokenroom_bridge.jobs import Attempt, Job, cancel_frame, digest
from tokenroom_bridge.roster import Box, Card, Roster
from tokenroom_bridge.scheduler import Scheduler
from tokenroom_common.transcript import Transcript
from tokenroom_protocol.cards import CardReport
from tokenroom_protocol.frames import Frame, Type
from tokenroom_protocol.jobs import BridgeBeat, HeldJob
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.work import read_work

_COPIES_PER_BEAT = 256


def follow(scheduler: Scheduler, beat: BridgeBeat, limits: Limits) -> list[str]:
    """Makes a standby's copies match the active bridge's jobs. Returns those that it lacks."""
    for name in beat.done:
        if key := scheduler.by_digest.get(name):
            scheduler.forget(scheduler.by_key[key][0])
    if beat.holds is None:
        return []
    held = set(beat.holds)
    for job in scheduler.jobs():
        # A newer request may still be on its way to the active bridge.
        if digest(job.key) not in held and scheduler.now - job.received_at > limits.heartbeat_s:
            job.missed_beats += 1
            if job.missed_beats > 1:
                scheduler.forget(job)
    return sorted(held - scheduler.by_digest.keys())[:_COPIES_PER_BEAT]


def copies(scheduler: Scheduler, lacks: list[str], standby: str, limits: Limits) -> list[Frame]:
    """The requests that a standby missed because it started later."""
    frames, size = [], 0
    for name in lacks[:_COPIES_PER_BEAT]:
        if key := scheduler.by_digest.get(name):
            job = scheduler.by_key[key][0]
            if limits.window_admits(size, job.size):
                size += job.size
                fields = {"requestId": key[1], "copyFor": key[0] or "", "model": job.model}
                fields |= {"requester": job.requester[1] or ""}
                frames.append(Frame(Type.CLUSTER_REQUEST, job.request | fields, to=standby))
    return frames


def adopt(
    scheduler: Scheduler, roster: Roster, box: Box, attempt_id: str, held: HeldJob, limits: Limits
) -> None:
    """Carries on with a job that another bridge dispatched, or stops one that is stale."""
    if attempt_id in scheduler.running:
        return
    info, key = held.job, (held.job.reply_to, held.job.request_id)
    found = Job.of(key, read_work(held.request), scheduler.now, limits)
    model = found.model
    # Programs reuse ids, so only the same messages make it the same request.
    twins = [job for job in scheduler.by_key.get(key, []) if job.asks_the_same_as(found)]
    waiting = next((job for job in twins if job.attempt is None and not job.attempts), None)
    if waiting is None and (twins or scheduler.finished.get(key) or scheduler.gave_up(attempt_id)):
        scheduler.actions.append(cancel_frame(attempt_id, box.address, scheduler.term))
        return
    job = waiting or found
    if waiting is None:
        scheduler.hold(job)
    job.deadline = scheduler.now + min(info.deadline_ms / 1000, limits.deadline_s)
    job.attempts, job.reader_has = info.attempt, 0
    job.transcript = Transcript(info.first_seq)
    job.start_after(info.continues)
    job.written_by = info.written_by
    job.expect(roster.habits_of(model))
    card = box.cards.get((held.gpu, model)) or Card(
        box, CardReport(model=model or "?", gpu=held.gpu)
    )
    attempt = Attempt(
        attempt_id, card, found.streams, scheduler.now, info.first_seq, info.continues
    )
    scheduler.run(job, attempt, resume=True)
