"""The alert decision, as sequences of looks at the cluster, one a second."""

from tokenroom_gateway.monitoring.alerts import Alerts
from tokenroom_protocol.limits import Limits
from tokenroom_protocol.overview import AsleepBox, BoxLoad, CardLoad


def box(node="a", online=True, **states):
    cards = [
        CardLoad(model=model, state=state.replace("slow", "ready"), degraded=state == "slow")
        for model, state in states.items()
    ]
    return BoxLoad(node=node, online=online, cards=cards)


WELL = [box(m="ready")]
GONE = "The box 'a' is gone.\nThe model 'm' is unavailable."
BACK = "The box 'a' is back.\nThe model 'm' is available again."


def told(*spells, **limits):
    """Each spell is a number of seconds and what the looks in it see."""
    alerts = Alerts(Limits(**limits))
    looks = [boxes for seconds, boxes in spells for _ in range(seconds)]
    said = [alerts.observe(boxes, now) for now, boxes in enumerate(looks)]
    return [alert.text for alert in said if alert]


def test_a_killed_box_is_one_alert_and_its_slow_return_one_recovery():
    lost = box(online=False, m="ready")
    away = [(5, WELL), (10, [lost]), (100, []), (2, [box()]), (200, [box(m="loading")])]
    assert told(*away) == [GONE]
    assert told(*away, (4000, WELL)) == [GONE, BACK]


def test_the_recovery_waits_for_the_last_of_a_boxs_models():
    both = [box(m="ready", n="ready")]
    said = told((5, both), (20, []), (60, [box(m="ready", n="loading")]), (60, both))
    assert len(said) == 2 and said[1].count("available again") == 2


def test_a_reconnect_a_takeover_and_a_relay_restart_say_nothing():
    assert told((5, WELL), (4, []), (20, WELL), (9, None), (8, []), (60, WELL)) == []


def test_a_quick_restart_with_a_slow_load_names_the_model_and_not_the_box():
    twice = [box(online=False, m="ready"), box(m="loading")]
    alert, recovery = told((5, WELL), (8, twice), (60, twice[1:]), (30, WELL))
    assert "'m' is unavailable" in alert and "gone" not in alert
    assert "'m' is available again" in recovery


def test_what_the_operator_does_is_no_alarm():
    assert told((5, WELL), (30, [box(m="unloading")]), (60, [box()])) == []
    assert told((5, WELL), (60, [box()])) == []
    assert told((5, WELL), (60, [box(n="loading")]), (1, [box(n="failed")]), (30, [box()])) == []
    assert told((5, WELL), (2, [box(m="restarting")]), (60, [box(m="loading")]), (9, WELL)) == []
    assert told((5, WELL), (30, [box(m="draining")]), (60, []), (9, [box(m="loading")])) == []
    stopping = [(5, WELL), (30, [box(m="draining")]), (1, [box(m="restarting")]), (60, [])]
    assert told(*stopping) == []
    assert told(*stopping[:2], (5, WELL), *stopping[2:]) == [GONE]


def test_an_unreachable_cluster_is_one_alert_however_many_boxes_it_has():
    many = [box(f"b{n}", m="ready") for n in range(50)]
    alert, recovery = told((5, many), (300, None), (3, []), (5, many[:9]), (60, many))
    assert alert.startswith("The cluster is unreachable") and "\n" not in alert
    assert recovery == "The cluster answers again."


def test_a_box_that_is_still_gone_after_an_outage_is_not_told_again():
    said = told((5, WELL), (20, []), (60, None), (60, []), (30, WELL))
    assert [said[0], said[2:]] == [GONE, ["The cluster answers again.", BACK]]


def test_boxes_that_go_together_share_a_bounded_message():
    many = [box(f"b{n}", m="ready") for n in range(50)]
    (alert,) = told((5, many), (1, many[:20]), (60, []))
    assert alert.count("\n") == 20 and alert.endswith("And 31 more.")


def test_a_model_that_another_box_has_stays_available():
    other = box("b", m="ready")
    assert told((5, [*WELL, other]), (30, [other])) == ["The box 'a' is gone."]
    assert told((5, WELL), (30, []), (30, [other])) == [GONE, "The model 'm' is available again."]


def test_a_card_that_degrades_or_fails_and_recovers():
    alert, recovery = told((5, WELL), (60, [box(m="slow")]), (30, WELL))
    assert "is degraded" in alert and recovery == "Card '0' of 'a', with 'm', has recovered."
    alert, ending = told(
        (5, WELL), (9, [box(m="restarting")]), (60, [box(m="failed")]), (9, [box()])
    )
    assert "unavailable" in alert and "'restarting'" in alert
    assert ending.count("no longer in service") == 2
    assert told((5, WELL), (30, [box(m="slow")]), (30, []))[1:] == [GONE]


def test_a_pin_that_does_not_start_after_a_reboot_is_told():
    maintenance = [(5, WELL), (30, [box(m="draining")]), (60, [])]
    broken = [(2, [box(m="loading")]), (60, [box(m="failed")]), (60, [box(m="loading")])]
    for before in ([], maintenance):
        alert, recovery = told(*before, *broken, (30, WELL))
        assert "'m' is unavailable" in alert and "'failed'" in alert
        assert "available again" in recovery and "has recovered" in recovery


def test_a_box_that_returns_without_its_model_says_so():
    said = told((5, WELL), (30, []), (60, [box()]))
    assert said == [GONE, "The box 'a' is back.\nThe model 'm' is no longer in service."]


def test_flapping_dies_down_and_still_ends_in_a_recovery():
    said = told(*[(15, WELL), (15, [])] * 100, (1000, WELL))
    assert said == [GONE, BACK] * 3


def test_the_rate_is_bounded_and_nothing_is_left_untold():
    many = [box(f"b{n}") for n in range(10)]
    spells = [(10, many[n:]) for n in range(11)]
    assert len(told(*spells, alerts_per_hour=3)) == 3
    assert told(*spells, (3600, []), alerts_per_hour=3)[3].count("is gone") == 7


def test_a_name_cannot_forge_a_line():
    (alert,) = told((1, [box("x\nThe box 'y' is back.\x1b[2J")]), (9, []))
    assert alert.isprintable()


def resting(why, node="a", **fields):
    card = CardLoad(model="m", state="draining", rest=why)
    own = why if why != "yielded" else None
    return BoxLoad(**{"node": node, "online": True, "cards": [card], "rest": own} | fields)


def asleep(rest="asleep", node="a", **fields):
    card = CardLoad(model="m", rest=rest)
    return AsleepBox(node=node, online=False, rest=rest, cards=[card], neighbours=1, **fields)


STUCK = "The box 'a' did not wake. Switch it on."


def test_a_pause_a_yield_and_their_end_say_nothing():
    back = [(200, [box(m="restarting")]), (60, WELL)]
    for why in ("paused", "yielded"):
        assert told((5, WELL), (600, [resting(why)]), *back) == []
        assert told((600, [resting(why)]), *back) == []  # the gateway starts meanwhile
        assert told((600, [resting(why)]), *back, (30, [])) == [GONE]


def test_a_paused_box_may_restart_or_be_switched_off_even_without_cards():
    for paused in (resting("paused"), resting("paused", cards=[])):
        away = [(5, WELL), (5, [paused]), (10, [paused.model_copy(update={"online": False})])]
        assert told(*away, (600, []), (60, [paused]), (200, [box(m="loading")]), (9, WELL)) == []
    assert told((5, WELL), (10, [resting("paused", online=False)]), (60, [])) == []
    assert told((5, [paused]), (5, [box()]), (30, [])) == ["The box 'a' is gone."]


def test_a_box_that_dies_while_it_yields_is_gone():
    assert told((5, WELL), (30, [resting("yielded")]), (30, [])) == ["The box 'a' is gone."]


def test_sleeping_and_waking_say_nothing_even_if_the_bridge_restarts_meanwhile():
    night = [(1, [resting("asleep")]), (600, [asleep()]), (3, None), (60, []), (60, [asleep()])]
    morning = [(80, [asleep("waking")]), (20, [box(m="cooling")]), (60, WELL)]
    assert told((5, WELL), *night, *morning) == told(*night[1:], *morning) == []
    assert told(*night, *morning, (30, [])) == [GONE]


def test_a_box_that_did_not_wake_is_one_alert_until_it_is_back():
    failed, again = [asleep(fault="no")], [asleep("waking", fault="no")]
    tries = [(5, WELL), (60, [asleep()]), (300, failed), (90, again)]
    forgotten = [(600, []), (3, None), (600, [asleep()])]  # by the bridge, and then by a new one
    assert told(*tries, *forgotten) == told((60, failed)) == [STUCK]
    assert told(*tries, *forgotten, (30, WELL)) == [STUCK, "The box 'a' is back."]


def test_a_model_that_a_sleeping_box_has_stays_available():
    other = asleep(node="b")
    assert told((5, [*WELL, other]), (30, [other])) == ["The box 'a' is gone."]


def test_a_model_that_is_paused_on_a_sleeping_box_is_not_available():
    other = asleep(node="b").model_copy(update={"cards": resting("paused").cards})
    assert told((5, [*WELL, other]), (30, [other])) == [GONE]


def test_a_rest_is_no_recovery_for_a_failed_card():
    failed = (30, [box(m="failed")])
    for rest in (asleep().model_copy(update={"cards": []}), resting("paused")):
        assert told(failed, (600, [rest]), failed) == told(failed)
