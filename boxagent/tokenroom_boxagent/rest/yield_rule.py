"""Decides from a GPU's readings when to leave it to another program, and when to return. No I/O.

Time passes only with readings. So no failing driver, suspend or clock can end a wait.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tokenroom_boxagent.hardware.other_use import UNKNOWN_PID, OtherUse, Program
from tokenroom_protocol.limits import Limits

_SQUEEZED_HASTE = 3  # a game that gets no memory does not wait long for it
_SCENE_FACTOR = 4  # a window's graphics take about `yield_memory_bytes` at most; a game's far more
_Memory = Mapping[int, int]


@dataclass(frozen=True)
class YieldState:
    reason: str | None = None
    """Why the card is yielded. None while it serves."""
    use_s: float = 0
    """Rises while another program uses the card, and falls while none does."""
    calm_s: float = 0
    """For how long it has served, or has been quiet while yielded."""
    wait_s: float = 0
    """The quiet time that the last yield called for. 0 once that is long ago."""
    unused_s: float = 0
    """While yielded: for how long there has been no load, though maybe memory held."""
    users: frozenset[int] = frozenset()
    """The processes that it is yielded to."""
    memory: tuple[_Memory, _Memory] | None = field(default=None, repr=False)
    """What each process held at two earlier times, the older first."""
    memory_age_s: float = 0


def decide(
    state: YieldState, use: OtherUse | None, elapsed_s: float, pins_bytes: int, limits: Limits
) -> YieldState:
    """Return the state after a reading that covers `elapsed_s`. `use` is None if it failed."""
    if use is None:
        return state
    state = _remember_memory(state, use, elapsed_s, limits)
    squeezed = _squeezed(state, use, limits)
    users = squeezed or _busy(state, use, limits) or _with_scenes(use, limits)
    step_s = elapsed_s * (_SQUEEZED_HASTE if squeezed else 1 if users else -1)
    state = replace(state, use_s=min(max(state.use_s + step_s, 0), limits.yield_after_s))
    if state.use_s >= limits.yield_after_s and users:
        return _yielded_to(users, state, use, limits)
    if state.reason is not None:
        return _waited(state, use, elapsed_s, pins_bytes, limits)
    calm_s = state.calm_s + elapsed_s
    wait_s = 0 if calm_s >= limits.yield_longest_s else state.wait_s
    return replace(state, calm_s=calm_s, wait_s=wait_s)


def _remember_memory(
    state: YieldState, use: OtherUse, elapsed_s: float, limits: Limits
) -> YieldState:
    now = {program.pid: program.memory_bytes for program in use.programs}
    if state.memory is None:
        return replace(state, memory=(now, now))
    if state.memory_age_s < limits.yield_quiet_s:
        return replace(state, memory_age_s=state.memory_age_s + elapsed_s)
    return replace(state, memory=(state.memory[1], now), memory_age_s=0)


def _squeezed(state: YieldState, use: OtherUse, limits: Limits) -> list[Program]:
    """Return the programs that have lately taken the card's last memory, and so may want more."""
    enough, earlier = limits.yield_memory_bytes, state.memory[0] if state.memory else {}
    if use.free_bytes is None or use.free_bytes >= enough:
        return []
    known = (program for program in use.programs if program.pid != UNKNOWN_PID)
    return [p for p in known if p.memory_bytes - earlier.get(p.pid, 0) >= enough]


def _busy(state: YieldState, use: OtherUse, limits: Limits) -> list[Program]:
    """Return the programs behind a real load. Half of it will do for a game in its menu."""
    enough = limits.yield_load_percent
    if (total := sum(program.load_percent for program in use.programs)) >= enough:
        return [p for p in use.programs if p.load_percent * len(use.programs) * 2 >= total]
    known = state.users - {UNKNOWN_PID}  # that one includes the desktop
    return [p for p in use.programs if p.pid in known and p.load_percent >= enough / 2]


def _with_scenes(use: OtherUse, limits: Limits) -> list[Program]:
    """Return the games that are loading, or wait in the background."""
    enough = _SCENE_FACTOR * limits.yield_memory_bytes
    return [p for p in use.programs if p.draws and p.memory_bytes >= enough]


def _yielded_to(
    users: list[Program], state: YieldState, use: OtherUse, limits: Limits
) -> YieldState:
    earlier = state.users & {program.pid for program in use.programs}
    wait_s = state.wait_s
    if state.reason is None:
        wait_s = max(min(2 * wait_s, limits.yield_longest_s), limits.yield_quiet_s)
    # An earlier user goes first, so that the reason stays put while two take turns.
    first = max(users, key=lambda p: (p.pid in earlier, p.memory_bytes, p.load_percent))
    return replace(
        state,
        reason=f"{_name(first)} is using it",
        users=earlier | {program.pid for program in users},
        wait_s=wait_s,
        calm_s=0,
        unused_s=0,
    )


def _waited(
    state: YieldState, use: OtherUse, elapsed_s: float, pins_bytes: int, limits: Limits
) -> YieldState:
    state = replace(state, unused_s=state.unused_s + elapsed_s)
    for program in use.programs:
        # Memory that has no known owner may be a desktop's, which would never give it up.
        counts = program.pid != UNKNOWN_PID or state.unused_s < limits.yield_longest_s
        holds = program.memory_bytes >= limits.yield_memory_bytes
        if program.pid in state.users and holds and counts:
            reason = state.reason if state.use_s else f"{_name(program)} still holds its memory"
            return replace(state, reason=reason, calm_s=0)
    if state.use_s:  # a burst delays the return, but only real use starts the wait anew
        return state
    state = replace(state, calm_s=state.calm_s + elapsed_s)
    if state.calm_s < state.wait_s:
        return replace(state, reason=f"it returns after {state.wait_s:g} s of quiet")
    if use.free_bytes is not None and use.free_bytes < pins_bytes:
        return replace(state, reason="other programs leave too little memory for its pins")
    return YieldState(wait_s=state.wait_s)


def _name(program: Program) -> str:
    return program.name or "another program"
