"""Builds the one response that ends a request."""

from tokenroom_bridge.events import Action, RequestEnded
from tokenroom_bridge.jobs.job import Job, milliseconds
from tokenroom_bridge.jobs.request import RequestKey
from tokenroom_protocol.errors import OverloadedError, RequestTimeoutError, TokenroomError
from tokenroom_protocol.messages import ClusterRequest, ClusterResponse
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_protocol.work.base import Result


def complete_result(job: Job, result: Result, now: float) -> Result:
    """Return a box's result with who answered, and with times from the request's arrival."""
    attempt, received_at = job.attempt, job.request.received_at
    assert attempt is not None
    began_ms, first_token_ms = milliseconds(attempt.started_at - received_at), None
    if attempt.first_seq and job.text.first_chunk_at is not None:
        first_token_ms = milliseconds(job.text.first_chunk_at - received_at)
    elif result.first_token_ms is not None:
        first_token_ms = began_ms + result.first_token_ms
    fields = {
        "model": job.model,
        "node": attempt.card.box.report.node,
        "gpu": result.gpu or attempt.card.report.gpu,
        "attempts": job.attempts.total,
        "elapsed_ms": milliseconds(now - received_at),
        "queue_ms": max(began_ms - sum(failed.ms for failed in job.attempts.tries), 0),
        "first_token_ms": first_token_ms,
    }
    return result.model_copy(update=fields)


def error_for(key: RequestKey, error: TokenroomError) -> TokenroomError:
    """Return the error as its client knows it: the base protocol has no `overloaded`."""
    is_unknown = key.client is None and isinstance(error, OverloadedError)
    return RequestTimeoutError(error.message) if is_unknown else error


def respond(
    key: RequestKey, outcome: Result | TokenroomError, model: str | None = None
) -> tuple[ClusterResponse, RequestEnded]:
    response = ClusterResponse(
        request_id=key.request_id, to=key.client, outcome=RawOutcome.of(outcome)
    )
    if isinstance(outcome, Result):
        return response, RequestEnded(*key, "ok", model, outcome.node, outcome.elapsed_ms)
    return response, RequestEnded(*key, outcome.code, model, outcome.details.get("node"))


def refuse(request: ClusterRequest, error: TokenroomError) -> list[Action]:
    """Return the response to a request that does not become a job."""
    key = RequestKey(request.sender, request.request_id)
    return [*respond(key, error_for(key, error))]
