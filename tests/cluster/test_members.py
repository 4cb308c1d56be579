"""Invitations, revocations and the end of the shared token, on one relay."""

import asyncio

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.cluster import TOKEN
from tests.support.private_room import Hub, new_token
from tests.support.waiting import until
from tokenroom import BadRequestError, ForbiddenError, OverloadedError
from tokenroom._members import Members
from tokenroom_common import storage
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.members import Change, Rights, SignedChange


@pytest.fixture
async def hub(cluster):
    return await Hub(cluster).start()


async def serve(cluster, hub, *tokens):
    """Starts a bridge, the hub's own client, and a box for each token."""
    await cluster.bridge()
    cluster.ask, boxes = await cluster.client(), []
    for n, token in enumerate(tokens):
        boxes.append(await cluster.box(f"b{n}", settings=hub.away(token), continues=["content"]))
        await cluster.serving(n + 1)
    return boxes


async def refusal(hub, token, query=""):
    with pytest.raises(InvalidStatus) as refused:
        await hub.program(token, query)
    assert refused.value.response.status_code == 401
    return refused.value.response.body.decode()


async def test_an_invitation_works_once_and_is_stored_only_as_a_hash(cluster, hub):
    secret = await hub.invite("Anna's laptop")
    assert (await hub.member("Anna's laptop")).state == "invited"
    await refusal(hub, secret)
    token = await hub.redeem(secret)
    await hub.restart()
    with pytest.raises(ForbiddenError, match="used already"):
        await hub.redeem(secret)
    await hub.redeem(secret, token)  # the same machine, which never saw the answer
    await hub.program(token)
    assert (await hub.member("Anna's laptop")).state == "online"
    stored = "".join(path.read_text() for path in cluster.home.rglob("*") if path.is_file())
    assert "Anna" in stored and secret not in stored and token not in stored


async def test_expired_mistyped_replaced_and_withdrawn_invitations_say_so(hub):
    expired = await hub.invite("late", valid_s=-1)
    replaced, withdrawn = await hub.invite("twice"), await hub.invite("never")
    newer = await hub.invite("Twice")
    await hub.revoke("never")
    for secret, reason in [
        (expired, "has expired"),
        (newer[:-1] + "-_"[newer[-1] == "-"], "does not know that invitation"),
        (replaced, "replaced by a newer one"),
        (withdrawn, "was revoked"),
    ]:
        with pytest.raises(ForbiddenError, match=reason):
            await hub.redeem(secret)
    await hub.redeem(newer)
    members = (await hub.listing()).members
    assert [(m.name, m.state) for m in members] == [("late", "expired"), ("Twice", "offline")]


async def test_one_of_many_machines_that_race_for_an_invitation_gets_in(hub):
    secret, tokens = await hub.invite("anna"), [new_token() for _ in range(8)]
    outcomes = await asyncio.gather(
        *(hub.redeem(secret, t) for t in tokens), return_exceptions=True
    )
    (winner,) = [outcome for outcome in outcomes if isinstance(outcome, str)]
    for token in tokens:
        await (hub.program(token) if token == winner else refusal(hub, token))


async def test_bad_names_are_refused_with_the_reason(hub):
    await hub.admit("anna")
    with pytest.raises(BadRequestError, match="member already"):
        await hub.invite(" ANNA ")
    for name in ["", "a\nb", "<b>", "-x", "x" * 65]:
        with pytest.raises(BadRequestError, match="letters, digits"):
            await hub.invite(name)
    with pytest.raises(BadRequestError, match="The members are: anna"):
        await hub.revoke("ana")


async def test_a_revoked_box_is_cut_off_and_its_answer_goes_on_elsewhere(cluster, hub):
    cluster.limit(box_silence_s=900, box_grace_s=900)  # so only the cut can move the answer
    token = await hub.admit("anna")
    annas, other = await serve(cluster, hub, token, await hub.admit("ben"))
    bystander, laptop = await hub.program(TOKEN), await hub.program(token)
    async with cluster.ask.stream("one PAUSE two") as stream:
        await anext(stream)
        assert annas.engine.requests
        other.engine.go.set()
        await hub.revoke("anna")
        result = await stream.result()
    assert (result.content, result.node) == ("one two", "b1")
    assert await until(lambda: laptop.socket.close_code) == 4003
    assert bystander.socket.close_code is None
    await hub.restart()
    assert "revoked the member 'anna'" in await refusal(hub, token)
    await hub.program(await hub.admit("anna"))
    await refusal(hub, token)


async def test_only_the_operator_changes_the_list_and_an_old_change_undoes_nothing(cluster, hub):
    token = await hub.admit("anna")
    (old,) = next(iter(hub.role.rooms.guards.values())).members.snapshot().changes
    ben = await hub.program(await hub.admit("ben", Rights.BRIDGE))
    await hub.revoke("anna")

    async def send(change):
        return await ben.ask("llm_members", "llm_members", {"change": change})

    assert [member["name"] for member in (await send(old.to_payload()))["members"]] == ["ben"]
    await refusal(hub, token)
    room, operator = (await hub.listing()).room, OperatorKey.load(cluster.home)
    for key, in_room, code in [
        (OperatorKey.make(), room, "forbidden"),
        (None, room, "forbidden"),
        (operator, "0" * 64, "bad_request"),
    ]:
        change = SignedChange.unsigned(Change(room=in_room, ends_shared_token=True))
        signature = key and key.sign(change.signed_bytes)
        assert (await send(change.to_payload() | {"signature": signature}))["errorCode"] == code
    for junk in [None, 5, [], {}, {"document": 1}]:
        assert (await send(junk))["errorCode"] == "bad_request"
    assert (await hub.listing()).shared_token_works
    with pytest.raises(ForbiddenError, match="Only the operator"):
        await hub.as_operator(lambda members: members.revoke("ben"), **hub.away())


async def test_ending_the_shared_token_names_its_users_and_spares_the_hub(cluster, hub):
    await serve(cluster, hub, TOKEN, await hub.admit("anna"))
    await (await hub.program(TOKEN)).close()

    async def users():
        listed = (await hub.listing()).shared_token_users
        return {(user.role, user.node, user.host, user.online) for user in listed}

    expected = {("boxes", "b0", "127.0.0.1", True), ("legacy", None, "127.0.0.1", False)}
    assert await users() == expected
    assert not (await hub.end_shared_token()).shared_token_works
    for _ in range(2):
        assert "ended this room's shared token" in await refusal(hub, TOKEN)
        await cluster.serving(1)
        assert (await cluster.ask.chat("hi")).node == "b1"
        await hub.restart()


async def test_usage_goes_by_member_counts_an_answer_once_and_lasts(cluster, hub):
    await serve(cluster, hub, await hub.admit("box"))
    token = await hub.admit("anna", Rights.ASK)
    anna = await hub.program(token, "&address=anna")
    request = {"requestId": "r", "messages": [{"role": "user", "content": "a b c"}]}
    for count, more in enumerate([{}, {"resumeFrom": 0}, {}, {"model": "none"}], 1):
        await anna.send("llm_cluster_request", request | more, from_="anna")
        await anna.expect("llm_cluster_response", "r", count)
    await cluster.ask.chat("by the hub")
    overview = await cluster.ask._open[0].overview()
    assert [request.member for request in overview.recent] == [None, "anna", "anna", "anna"]
    await hub.restart()
    member, one = await hub.member("anna"), anna.got("llm_cluster_response")[0]["usage"]
    assert dict(member.usage) == {
        "requests": 3,
        "errors": 1,
        "prompt_tokens": 2 * one["prompt_tokens"],
        "completion_tokens": 6,
    }
    assert member.state == "offline" and member.last_seen_at
    assert (await hub.member("box")).usage.requests == 0


async def test_a_full_disk_is_reported_and_the_invitation_survives_it(hub, monkeypatch):
    secret, token, bens = await hub.invite("anna"), new_token(), await hub.admit("ben")

    def fail(*_):
        raise SetupError("Cannot write: no space left on device.")

    with monkeypatch.context() as full:
        full.setattr(storage, "write_toml", fail)
        with pytest.raises(Exception, match="cannot save"):
            await hub.redeem(secret, token)
        with pytest.raises(SetupError, match=r"only until the relay restarts.*no space"):
            await hub.revoke("ben")
        await refusal(hub, bens)
    await hub.redeem(secret, token)
    await hub.restart()
    await hub.program(token)
    await refusal(hub, bens)


@pytest.mark.parametrize("content", ["", "\0" * 50, "version = 1", "version = 1\nroom = 5", "[["])
async def test_a_damaged_list_stops_the_relay_and_admits_nobody_by_mistake(cluster, hub, content):
    await hub.end_shared_token()
    await hub.stop()
    (path,) = cluster.home.glob("members/*.toml")
    path.write_text(content)
    with pytest.raises(SetupError, match="Restore it from a backup"):
        await hub.start()
    assert path.read_text() == content


async def test_a_room_without_members_stores_no_list(cluster, hub):
    await (await hub.program(TOKEN)).close()
    assert (await hub.listing()).members == []
    await hub.stop()
    assert not (cluster.home / "members").exists()


async def test_a_full_list_still_takes_a_revocation(cluster):
    cluster.limit(member_changes=1)
    hub = await Hub(cluster).start()
    await hub.admit("anna")
    with pytest.raises(OverloadedError, match="member_changes"):
        await hub.invite("ben")
    assert (await hub.revoke("anna")).members == []


async def test_an_open_relay_makes_no_room_of_a_revoked_token(cluster):
    hub = await Hub(cluster, relay_open=True).start()
    token = await hub.admit("anna")
    await hub.revoke("anna")
    assert "revoked" in await refusal(hub, token)
    with pytest.raises(BadRequestError, match="RVS_TOKEN"):
        await hub.as_operator(Members.listing, rvs_token=["any other"])


async def test_one_member_cannot_fill_the_room(cluster):
    cluster.limit(room_peers=6)
    hub = await Hub(cluster).start()
    annas, bens = await hub.admit("anna"), await hub.admit("ben")
    await until(lambda: not hub.role.rooms.by_key)
    for _ in range(3):
        await hub.program(annas)
    with pytest.raises(InvalidStatus, match="503"):
        await hub.program(annas)
    await hub.program(bens)
