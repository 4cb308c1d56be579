"""A simulated room with a library. Its boxes obey every step, and fail the test on a wrong one."""

import hashlib

from tests.support.simulated_room import BoxPeer, BridgePeer, ClientPeer, Peer, SimulatedRoom
from tokenroom_protocol import messages
from tokenroom_protocol.cards import AgentInfo, BoxReport, CardReport
from tokenroom_protocol.interfaces import LinkUp
from tokenroom_protocol.library import (
    Entry,
    Failure,
    Library,
    LibraryReport,
    Place,
    SignedLibrary,
    Traits,
)
from tokenroom_protocol.limits import MIB, Limits
from tokenroom_protocol.overview import ModelListing
from tokenroom_protocol.payloads import Raw
from tokenroom_protocol.weights import WeightFile, Weights

LOAD_S, FETCH_S = 1, 3


def entry(model, mib=6, capabilities=(), source=None, **fields):
    file = WeightFile(name="m.gguf", size=mib * MIB, sha256=hashlib.sha256(b"m").hexdigest())
    traits = Traits(capabilities=list(capabilities), least_bytes=mib * MIB)
    weights = Weights(source=source or f"{model}.gguf", parts=[file])
    return Entry(model=model, weights=weights, traits=traits, **fields)


def signed(*entries, version=1, signature="operator"):
    library = SignedLibrary.unsigned(Library(version=version, entries=list(entries)))
    return library.model_copy(update={"signature": signature})


class LibraryBox(BoxPeer):
    """`cards` has each card's memory in MiB, or the name of its pin."""

    def __init__(self, room, node, cards, library, on_disk=None, key="operator", broken=()):
        Peer.__init__(self, room, f"box-{node}")
        self.node, self.cards, self.key, self.broken = node, dict(cards), key, set(broken)
        self.card = CardReport(model="any", ctx=4096, slots=2, continues=["text"], features=[])
        self.attempts, self.connection, self.term = {}, 0, 0
        self.library, self.last_step, self.ignores_steps = library, None, False
        self.failed_cards = set()
        self.entries = library.read().by_name if library else {}
        self.on_disk = set(self.entries if on_disk is None else on_disk)
        self.ready_at, self.fetched_at, self.failed_until = {}, {}, {}
        self.handle(LinkUp(extensions=True))

    @property
    def loaded(self):
        return {model for (_, model), at in self.ready_at.items() if at <= self.room.now}

    def mib(self, model):
        return self.entries[model].weights.size // MIB

    def heartbeat(self):
        def card(gpu, model, **more):
            return self.card.model_copy(update={"gpu": gpu, "model": model, **more})

        cards = [card(gpu, pin) for gpu, pin in self.cards.items() if isinstance(pin, str)]
        for (gpu, model), at in self.ready_at.items():
            state = "ready" if at <= self.room.now else "loading"
            state = "failed" if model in self.failed_cards else state
            cards.append(card(gpu, model, state=state, unpinned_mib=self.mib(model)))
        name, agent = f"llm@{self.node}", AgentInfo(connection=self.connection, term=self.term)
        library = self.library and self.library_report()
        report = BoxReport(
            instance_id=name, node=self.node, models=cards, agent=agent, library=library
        )
        self.send(messages.CardsReply(to="bridges", instance_id=name, report=Raw.of(report)))

    def library_report(self):
        places = [
            Place(
                gpu=gpu,
                is_cpu=gpu == "cpu",
                capacity_mib=mib,
                most_models=3,
                needs_mib={name: self.mib(name) for name in self.entries if self.mib(name) <= mib},
            )
            for gpu, mib in self.cards.items()
            if isinstance(mib, int)
        ]
        failing = [key for key, until in self.failed_until.items() if until > self.room.now]
        return LibraryReport(
            version=self.library.read().version,
            digest=self.library.digest,
            places=places,
            on_disk=sorted(self.on_disk),
            fetching=sorted(self.fetched_at),
            failures=[Failure(model=m, gpu=gpu, cause=f"{m} broke.") for gpu, m in failing],
            last_step=self.last_step,
        )

    def handle(self, event):
        match event:
            case messages.AskLibrary():
                self.send(messages.LibraryCopy(to=event.sender, library=self.library))
            case messages.LibraryCopy() if event.library.signature == self.key:
                self.library, self.entries = event.library, event.library.read().by_name
                self.heartbeat()
            case messages.LibraryStep() if self.obeys(event.step.term):
                self.take_step(event.step)
                self.heartbeat()
            case _:
                super().handle(event)

    def take_step(self, step):
        self.last_step, gpu, now = step.id, step.gpu, self.room.now
        self.room.steps.append((step.action.value, step.model, self.node))
        if self.ignores_steps:
            return
        if step.action == "fetch":
            assert step.model not in self.on_disk | self.fetched_at.keys(), "fetched twice"
            self.fetched_at[step.model] = now + FETCH_S
            return
        assert isinstance(self.cards[gpu], int), "a pin was touched"
        for model in step.evict if step.action == "load" else [step.model]:
            running = [a.message for a in self.attempts.values() if a.outcome is None]
            assert (gpu, model) not in [(m.dispatch.gpu, m.work.model) for m in running], "cut"
            del self.ready_at[gpu, model]
        if step.action == "load":
            assert step.model in self.on_disk
            assert (gpu, step.model) not in self.ready_at, "loaded twice"
            self.ready_at[gpu, step.model] = now + LOAD_S
            sizes = [self.mib(model) for at, model in self.ready_at if at == gpu]
            assert sum(sizes) <= self.cards[gpu], "overfilled"
            assert len(sizes) <= 3, "too many models"

    def take_request(self, message):
        gpu, model = message.dispatch.gpu, message.work.model
        is_resumed = message.request_id in self.attempts  # it may have ended before an unload
        assert is_resumed or self.cards[gpu] == model or self.ready_at[gpu, model] <= self.room.now
        super().take_request(message)

    def tick(self):
        now = self.room.now
        for model, at in list(self.fetched_at.items()):
            if at <= now:
                del self.fetched_at[model]
                has_it = any(model in box.on_disk for box in self.room.of(LibraryBox))
                if has_it or self.entries[model].weights.can_be_downloaded:
                    self.on_disk.add(model)
                else:
                    self.failed_until[None, model] = now + 100
        for (gpu, model), at in list(self.ready_at.items()):
            if at <= now and model in self.broken:
                del self.ready_at[gpu, model]
                self.failed_until[gpu, model] = now + self.room.limits.load_retry_s
        super().tick()


class LibraryRoom(SimulatedRoom):
    def __init__(self, *entries, bridges=1, **limits):
        super().__init__(Limits(**limits), "least-in-flight")
        self.library, self.steps = signed(*entries), []
        self.bridges = [BridgePeer(self, f"bridge-{n}") for n in range(bridges)]
        self.client = ClientPeer(self, "client")

    def box(self, node, cards=None, **options):
        box = LibraryBox(self, node, cards or {"0": 10}, **{"library": self.library} | options)
        self.wait(self.limits.box_silence_s + 1)
        return box

    def ask(self, model, stream=False, **fields):
        return self.client.ask("Hello", stream, model, **fields)

    def finish(self, *outcomes, within_s=60):
        """Let time pass until these requests have ended, and return their results or errors."""
        give_up_at = self.now + within_s
        while not all(outcome.done() for outcome in outcomes):
            assert self.now < give_up_at, (self.steps[-10:], self.listing())
            self.wait(0.25)
        return [outcome.result() for outcome in outcomes]

    def answer(self, model, **fields):
        return self.finish(self.ask(model, **fields))[0]

    def loads(self):
        return [model for action, model, _ in self.steps if action == "load"]

    def listing(self, keep=None):
        asked = messages.ListModels(request_id="list", sender="someone", keep=keep)
        bridge = next(peer for peer in self.of(BridgePeer) if peer.core.election.active)
        reply, *others = bridge.core.handle(asked, self.now)
        for message in others:
            if isinstance(message, messages.Message):
                bridge.send(message)
        return {info.model: info for info in reply.listing.read(ModelListing).models}
