"""Relays that are joined through a real NATS server share their members."""

import asyncio

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.cluster import TOKEN
from tests.support.nats import nats_node
from tests.support.private_room import Hub, new_token
from tests.support.waiting import until
from tokenroom._members import Members
from tokenroom_common.signing import OperatorKey


async def joined(hubs):
    def has_met(hub):
        return {other.role.rooms.relay_id for other in hubs} <= {*hub.role.rooms.relay_ids()}

    await until(lambda: all(map(has_met, hubs)))


@pytest.fixture
def nats_url():
    with nats_node() as (url, _):
        yield url


@pytest.fixture
async def hubs(nats_url, cluster):
    """The second has a home of its own, with only the operator's public key."""
    cluster.limit(heartbeat_s=0.5, box_silence_s=4)
    first = await Hub(cluster, nats=[nats_url]).start()
    keys, home = [OperatorKey.load(cluster.home).public], cluster.home.with_name("second")
    second = await Hub(cluster, nats=[nats_url], home=home, operator_keys=keys).start()
    await joined([first, second])
    return first, second


async def is_refused(hub, token, query=""):
    try:
        await (await hub.program(token, query)).close()
    except InvalidStatus:
        return True
    return False


async def test_a_member_joins_at_either_relay_and_is_revoked_at_both(hubs):
    first, second = hubs
    token = await second.redeem(await first.invite("anna"))
    programs = [await hub.program(token) for hub in reversed(hubs)]
    await programs.pop().close()
    assert (await first.member("anna")).state == "online"
    programs.append(await first.program(token))
    assert (await first.revoke("anna")).unconfirmed_relays == 0
    assert all([await is_refused(hub, token) for hub in hubs])
    await until(lambda: all(program.socket.close_code == 4003 for program in programs))


async def test_one_of_the_machines_that_race_at_two_relays_gets_in(hubs):
    for n in range(5):
        secret, tokens = await hubs[0].invite(f"anna{n}"), [new_token(), new_token()]
        racing = map(Hub.redeem, hubs, [secret] * 2, tokens)
        outcomes = await asyncio.gather(*racing, return_exceptions=True)
        (winner,) = [outcome for outcome in outcomes if isinstance(outcome, str)]
        for hub in hubs:
            assert [t for t in tokens if not await is_refused(hub, t)] == [winner]


async def test_a_relay_that_returns_with_an_old_list_learns_and_spreads_nothing_old(hubs):
    first, second = hubs
    token = await first.admit("anna")
    await second.stop()
    assert (await first.revoke("anna")).unconfirmed_relays == 1
    await second.start()
    await until(lambda: is_refused(second, token))
    assert await is_refused(first, token) and (await second.listing()).members == []


async def test_a_relay_without_the_operators_key_takes_nothing_and_is_reported(
    hubs, cluster, nats_url, caplog
):
    stranger = await Hub(cluster, nats=[nats_url], home=cluster.home.with_name("third")).start()
    await joined([*hubs, stranger])
    token = await hubs[0].admit("anna")
    assert (await hubs[0].listing()).unconfirmed_relays == 1
    assert await is_refused(stranger, token) and "members_not_trusted" in caplog.text


async def test_the_roles_of_either_hub_outlast_the_shared_token_at_both(hubs, cluster):
    old = await hubs[1].program(TOKEN)
    assert len((await hubs[0].listing()).shared_token_users) == 1
    await hubs[0].end_shared_token()
    assert await until(lambda: old.socket.close_code) == 4003
    for hub in hubs:
        assert await is_refused(hub, TOKEN)
        for home in (cluster.home, cluster.home.with_name("second")):
            assert not (await hub.as_operator(Members.listing, home=home)).shared_token_works


async def test_an_address_cannot_be_taken_over_from_another_relay(hubs):
    first, second = hubs
    victim = await first.program(await first.admit("ben"), "&address=victim")
    token = await first.admit("anna")
    # The second relay has had no peer so far, so it has not heard of the address.
    thief = await second.program(token, "&address=victim")
    assert await until(lambda: thief.socket.close_code) == 4000
    assert victim.socket.close_code is None
    sender = await second.program(TOKEN)
    await sender.send("llm_cluster_response", {"requestId": "r"}, to="victim")
    await victim.expect("llm_cluster_response", "r")
