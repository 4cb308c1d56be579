import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenroom_boxagent.attached.planner import (
    Load,
    OwnedModel,
    PlanInput,
    Unload,
    Wait,
    WantedModel,
    WillNotFit,
    plan,
)
from tokenroom_boxagent.engines.base import LoadedModel

A, B = WantedModel("a", size=10), WantedModel("b", size=10)
OURS = {"a": OwnedModel()}


def test_a_missing_pin_is_loaded_and_an_unpinned_model_of_ours_released():
    assert plan(PlanInput([B], [LoadedModel("a")], OURS, capacity=1)) == [Unload("a"), Load("b")]


def test_a_drifted_pin_is_reloaded_but_a_capped_context_is_no_drift():
    pin, owned = WantedModel("a", 9000), {"a": OwnedModel(asked_ctx=9000, got_ctx=8192)}
    assert plan(PlanInput([pin], [LoadedModel("a", 8192)], owned)) == []
    for drifted in (LoadedModel("a", 2048), LoadedModel("a", 8192, expires=True)):
        assert plan(PlanInput([pin], [drifted], owned)) == [Unload("a"), Load("a", 9000)]
        assert plan(PlanInput([pin], [drifted], owned, frozenset("a"))) == [Wait("a")]
        assert plan(PlanInput([pin], [drifted])) == []  # someone else loaded it


def test_only_the_operators_new_pin_displaces_another():
    for full in ({"capacity": 1}, {"free_bytes": 5}):
        state = ([A, B], [LoadedModel("a", size=10)], OURS)
        assert [type(step) for step in plan(PlanInput(*state, **full))] == [WillNotFit]
        assert plan(PlanInput(*state, **full, new_pin="b")) == [Unload("a"), Load("b")]


def test_a_pin_does_not_grow_at_anothers_cost():
    loaded = [LoadedModel("a", size=5), LoadedModel("theirs")]
    (step,) = plan(PlanInput([WantedModel("a", 9000, size=50)], loaded, OURS, free_bytes=10))
    assert isinstance(step, WillNotFit)


def test_nothing_is_evicted_in_vain():
    loaded = [LoadedModel("a", size=1), LoadedModel("theirs", size=50)]
    (step,) = plan(PlanInput([A, B], loaded, OURS, free_bytes=1, new_pin="b"))
    assert isinstance(step, WillNotFit)


names = st.sampled_from("abcde")


@st.composite
def any_state(draw):
    contexts, sizes = st.sampled_from([0, 1, 2]), st.integers(0, 9)
    wanted = [
        WantedModel(n, draw(contexts) or None, draw(sizes)) for n in sorted(draw(st.sets(names)))
    ]
    loaded = [
        LoadedModel(n, draw(contexts), draw(sizes), None, draw(st.booleans()), draw(st.booleans()))
        for n in sorted(draw(st.sets(names)))
    ]
    return PlanInput(
        wanted,
        loaded,
        {n: OwnedModel(draw(contexts), draw(contexts)) for n in sorted(draw(st.sets(names)))},
        draw(st.frozensets(names)),
        draw(st.none() | st.integers(1, 4)),
        draw(st.none() | st.integers(0, 20)),
        draw(st.sampled_from([None, *(pin.name for pin in wanted)])),
    )


@pytest.mark.slow
@given(any_state())
@settings(max_examples=400)
def test_no_plan_harms_another_program_or_overfills_the_engine(state):
    present = {model.name: model for model in state.loaded}
    most = max(state.capacity or 99, len(present))
    for step in plan(state):
        if isinstance(step, Unload):
            assert step.name in state.owned.keys() - state.busy
            assert not present.pop(step.name).pinned_by_other
        elif isinstance(step, Load):
            assert step.name in {pin.name for pin in state.wanted} - present.keys()
            present[step.name] = LoadedModel(step.name)
            assert len(present) <= most
    if state.new_pin is None:
        assert {r.name for r in state.loaded} & {pin.name for pin in state.wanted} <= set(present)
