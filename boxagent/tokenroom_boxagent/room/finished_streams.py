"""Remembers whose streams a box has finished, in case their bridge dies before passing them on."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

from tokenroom_protocol.jobs import Dispatch
from tokenroom_protocol.messages import HeldJob, RecallJob
from tokenroom_protocol.payloads import RawWork


class FinishedStreams:
    """Names each stream's attempt by its client and request. It keeps no prompt."""

    def __init__(self, is_kept: Callable[[str], bool]) -> None:
        """`is_kept` says whether the transcript of an attempt is still there."""
        self._is_kept = is_kept
        self._streams: OrderedDict[tuple[str | None, str], HeldJob] = OrderedDict()

    def add(self, attempt_id: str, model: str | None, dispatch: Dispatch) -> None:
        if job := dispatch.job:
            key, work = (job.reply_to, job.request_id), RawWork({"model": model, "stream": True})
            self._streams.pop(key, None)
            self._streams[key] = HeldJob(
                request_id=attempt_id, work=work, gpu=dispatch.gpu or "", job=job, recalled=True
            )
            self.expire()

    def find(self, asked: RecallJob) -> HeldJob | None:
        held = self._streams.get((asked.client, asked.request_id))
        return replace(held, to=asked.sender) if held and self._is_kept(held.request_id) else None

    def expire(self) -> None:
        """Forget the streams whose transcripts are gone. Those leave in the same order."""
        while self._streams and not self._is_kept(next(iter(self._streams.values())).request_id):
            self._streams.popitem(last=False)
