"""Keeps track of the build that one box uses: the first choice, stepping down, and changes."""

import asyncio
import contextlib
import hashlib
import shutil
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

import structlog

from tokenroom_boxagent.builds import download, record
from tokenroom_boxagent.builds.build import CONDA, OWN, TESTED_TAG, Build, examine_own, list_devices
from tokenroom_boxagent.builds.candidates import Candidate, candidates
from tokenroom_boxagent.builds.failures import Blame, EngineFailure
from tokenroom_boxagent.builds.record import Record
from tokenroom_boxagent.builds.remarks import describe, faster_build
from tokenroom_boxagent.builds.search import BuildOptions, Search, UsableBuild, installed
from tokenroom_boxagent.builds.variants import Variant, variants_for
from tokenroom_boxagent.files.work import Progress, off_loop
from tokenroom_boxagent.hardware.survey import Sensors
from tokenroom_protocol.commands import BuildDetail
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

log = structlog.get_logger()

_KEPT_VERDICTS = 16


class BuildSelector:
    def __init__(
        self,
        options: BuildOptions,
        state_folder: Path,
        sensors: Sensors,
        limits: Limits,
        notify: Callable[[str], None],
    ) -> None:
        self.options = options
        self.current: UsableBuild | None = None
        self._path = state_folder / record.RECORD_FILE
        self._sensors = sensors
        self._limits = limits
        self._notify = notify
        self._saved = self._record = Record()
        """They differ while a step down waits for proof that the build, not the model, failed."""
        self._usable: dict[str, UsableBuild] = {}
        """By key, so that the GPUs are not woken for every load."""
        self._has_advised = False
        self._lock = asyncio.Lock()
        self._writing = asyncio.Lock()

    @property
    def previous(self) -> str:
        return self._record.previous

    @property
    def variants_for_update(self) -> list[Variant]:
        """An update never takes a slower backend than the present one."""
        present = self.current.build.variant if self.current else None
        variants = variants_for(self._sensors.latest.machine)
        least = min(present.rank, variants[0].rank) if present else 0
        return [variant for variant in variants if variant.rank >= least]

    def detail(self) -> BuildDetail | None:
        if self.current is None:
            return None
        machine = self._sensors.latest.machine
        return describe(self.current.build, self._record, machine, self.options)

    def new_search(self, progress: Progress) -> Search:
        return Search(self.options, self._sensors.latest, self._limits, progress)

    async def open(self, patience_s: float | None = None) -> None:
        """Finds the build if it is there already. Fetches nothing, and writes nothing."""
        self._saved = self._record = await off_loop(partial(record.read, self._path))
        with contextlib.suppress(SetupError, TimeoutError):  # `choose` will look again
            async with asyncio.timeout(patience_s):
                search = self.new_search(lambda *_: None)
                self.current = await self.own_build() or await self._walk(search, offline=True)

    async def choose(self, progress: Progress) -> UsableBuild:
        """Returns the best build that works here, and fetches it if need be."""
        async with self._lock:
            return await self._choose(progress)

    async def own_build(self) -> UsableBuild | None:
        """The llama-server that the user has set, or put on PATH."""
        configured = self.options.program
        if (found := await off_loop(lambda: shutil.which(configured or "llama-server"))) is None:
            if configured is None:
                return None
            raise SetupError(f"TOKENROOM_LLAMA_SERVER is {configured}, which is not a program.")
        self._forget_another_machine()
        if OWN not in self._usable:
            examine = partial(examine_own, Path.cwd() / found, self._sensors.latest.visibility)
            self._usable[OWN] = UsableBuild(*await off_loop(examine))
        return self._usable[OWN]

    async def refresh_devices(self) -> None:
        """Lists the GPUs again, for their memory."""
        if (before := self.current) is not None:
            work = partial(list_devices, before.build.program, self._sensors.latest.visibility)
            with contextlib.suppress(SetupError):
                devices = (await off_loop(work)).devices
                if self.current is before and len(devices) == len(before.devices):
                    key = before.build.key if before.build.variant else OWN
                    self.current = self._usable[key] = UsableBuild(before.build, devices)

    async def note_answer(self, build: Build, *, on_gpu: bool) -> None:
        """A model has written its first tokens. From now on, a failure is not the build's."""
        is_proof = build.variant is not None and on_gpu == (build.variant is not Variant.CPU)
        if is_proof:
            known = self._record
            answered = list(dict.fromkeys([*known.answered, build.key]))[-_KEPT_VERDICTS:]
            on_trial = known.on_trial and build.channel != known.channel
            await self._save(known.model_copy(update={"answered": answered, "on_trial": on_trial}))

    async def step_down(
        self, build: Build, failure: EngineFailure, progress: Progress, *, on_gpu: bool
    ) -> bool:
        """A model has failed its first tokens. Returns whether there is another build to try."""
        async with self._lock:
            if self.current is not None and self.current.build != build:
                return True  # another card has stepped down already
            before = self._record
            is_suspect = on_gpu or build.variant is Variant.CPU or before.on_trial
            is_proven = build.variant is None or build.key in before.answered
            if failure.blame is not Blame.BUILD or is_proven or not is_suspect:
                return False
            reason = f"it failed its first tokens ({failure.message})"
            changes: dict[str, object] = {"failed": before.failed | {build.key: reason}}
            if before.on_trial:
                self._notify(f"The update is rolled back. {build.title}: {reason}.")
                changes |= {"channel": before.previous, "previous": "", "on_trial": False}
            self._record = before.model_copy(update=changes)
            try:
                await self._choose(progress)
            except SetupError:  # it fails on every build, so the model is more likely at fault
                self._record, self.current = self._saved, None
                with contextlib.suppress(SetupError):
                    if (best := (await self._choose(progress)).build) != build:
                        self._notify(f"The model fails on every build. Back to {best.title}.")
                return False
            return True

    async def offers(
        self, channel: str, search: Search, *, fetch: bool
    ) -> AsyncIterator[UsableBuild]:
        """For an update or a rollback: the builds of one channel that start, the best first."""
        for candidate in await off_loop(partial(self._candidates, channel)):
            if candidate.channel != channel:
                continue
            if fetch and candidate.variant not in self.variants_for_update:
                continue
            if not fetch and candidate.key in self._record.failed:
                continue
            build = await off_loop(partial(installed, self.options.cache, *candidate[:2]))
            if build is None and fetch:
                build = await search.fetch(*candidate[:2])
            if build and (usable := await search.examine(build)) and _serves(usable):
                yield usable

    async def adopt(self, usable: UsableBuild, search: Search) -> None:
        """Makes an offer the box's build."""
        async with self._lock:
            before, build = self._record, usable.build
            was = self.current.build.channel if self.current else ""
            previous = before.previous if was == build.channel else was
            earlier = {key: why for key, why in before.failed.items() if key != build.key}
            self.current = self._usable[build.key] = usable
            changes = {
                "channel": build.channel,
                "variant": build.variant,
                "previous": previous,
                "on_trial": was not in ("", build.channel) and build.key not in before.answered,
                "failed": dict([*(earlier | search.failed).items()][-_KEPT_VERDICTS:]),
                "passed_over": search.passed_over,
            }
            await self._save(before.model_copy(update=changes))
        await self.discard_if_unused(before.previous)

    async def discard_if_unused(self, channel: str) -> None:
        """Only the present release and the one before it are kept."""
        in_use = self.current.build.channel if self.current else ""
        if channel not in ("", CONDA, in_use, self._record.previous):
            await off_loop(partial(download.discard, self.options.cache, channel))

    async def _choose(self, progress: Progress) -> UsableBuild:
        await self._sensors.read()
        if own := await self.own_build():
            self.current = own
            return own
        search = self.new_search(progress)
        if (usable := await self._walk(search, offline=False)) is None:
            raise SetupError(
                f"There is no llama-server to start. {' '.join(search.passed_over)} Check the "
                "network, or put llama-server on PATH, or attach an engine with --engine."
            )
        self.current, build, before = usable, usable.build, self._record
        if (build.channel, build.variant) != (before.channel, before.variant):
            changes = {"channel": build.channel, "variant": build.variant}
            self._record = before.model_copy(update=changes | {"passed_over": search.passed_over})
            if news := [why for why in search.passed_over if why not in before.passed_over]:
                self._notify(f"It uses {build.title}. Passed over: {' '.join(news)}")
        if self._record.failed.keys() <= self._saved.failed.keys():
            await self._save(self._record)
        advice = faster_build(build, self._sensors.latest.machine, self.options)
        if advice and not self._has_advised and self.options.releases is not None:
            self._has_advised = True
            self._notify(advice)
        return usable

    async def _walk(self, search: Search, *, offline: bool) -> UsableBuild | None:
        """Offline, it gives up at the first build that would have to be fetched."""
        self._forget_another_machine()
        known = self._record
        order = await off_loop(partial(self._candidates, known.channel))
        # What was passed over before is tried again only if that needs no network.
        first_to_fetch = 0
        for position, (channel, variant, _) in enumerate(order):
            if (channel, variant) == (known.channel, known.variant):
                is_there = await off_loop(partial(installed, self.options.cache, channel, variant))
                first_to_fetch = position if is_there else 0
        useless_backends = set()
        for position, candidate in enumerate(order):
            channel, variant, stands_for_backend = candidate
            if variant.backend in useless_backends:
                continue
            if reason := known.failed.get(candidate.key):
                search.pass_over(channel, variant, reason)
            else:
                build = await off_loop(partial(installed, self.options.cache, channel, variant))
                if build is None and position >= first_to_fetch:
                    if offline:
                        return None
                    build = await search.fetch(channel, variant)
                if build is None:
                    continue
                if (usable := self._usable.get(build.key) or await search.examine(build)) is None:
                    continue
                if _serves(usable):
                    self._usable[candidate.key] = usable
                    return usable
            if stands_for_backend and variant is not Variant.CPU:
                useless_backends.add(variant.backend)
        return None

    def _candidates(self, channel: str) -> list[Candidate]:
        cache, variants = self.options.cache, variants_for(self._sensors.latest.machine)
        if channel not in ("", CONDA):
            return candidates(variants, channel, ())
        tag = TESTED_TAG if self.options.releases is not None else None
        if not channel and tag and any(installed(cache, tag, variant) for variant in variants):
            return candidates(variants, tag, ())
        return candidates(variants, tag, [v for v in Variant if installed(cache, CONDA, v)])

    def _forget_another_machine(self) -> None:
        """After a change of driver or card, every build deserves another try."""
        digest = hashlib.sha256(repr(self._sensors.latest.machine).encode()).hexdigest()[:16]
        if (known := self._record).machine != digest:
            kept = known.model_dump(include={"channel", "previous", "on_trial"})
            self._record, self._usable = Record(machine=digest, **kept), {}

    async def _save(self, new: Record) -> None:
        self._record = new
        if new != self._saved:
            self._saved = new
            try:
                async with self._writing:
                    await off_loop(partial(record.write, self._path, self._saved))
            except SetupError as error:  # a full disk must not keep a model from serving
                log.warning("build_not_recorded", reason=error.message)


def _serves(usable: UsableBuild) -> bool:
    return bool(usable.devices) or usable.build.variant is Variant.CPU
