"""Keeps a relay's member lists: takes the operator's changes, redeems invitations, and saves."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

import structlog

from tokenroom_common import hub_key, signing
from tokenroom_protocol import errors, members
from tokenroom_protocol.errors import (
    BadRequestError,
    ForbiddenError,
    OverloadedError,
    SetupError,
    TokenroomError,
)
from tokenroom_protocol.members import MemberListing, SignedChange
from tokenroom_protocol.messages import AskMembers, MembersReply
from tokenroom_protocol.payloads import RawOutcome
from tokenroom_relay.members.exchange import Exchange
from tokenroom_relay.members.guard import Guard
from tokenroom_relay.members.list_file import ListFile
from tokenroom_relay.members.member_list import Snapshot, room_id
from tokenroom_relay.peer import CloseCode, Peer
from tokenroom_relay.room import Room
from tokenroom_relay.rooms import Rooms, room_key

log = structlog.get_logger()

_QUESTIONS_PER_OWNER = 16


class MemberService:
    def __init__(
        self,
        rooms: Rooms,
        tokens: Sequence[str],
        home: Path,
        operator_keys: Sequence[str],
        port: int,
    ) -> None:
        """Load the lists of the rooms with these shared tokens. `port` tells relays apart."""
        self._rooms, self._limits = rooms, rooms.limits
        self._operator_keys = operator_keys
        self._files: dict[bytes, ListFile] = {}
        for token in tokens:
            key, proof = room_key(token), hub_key.proof(home, token)
            self._files[key] = ListFile(home, room_id(key))
            relay_name = members.digest(f"{proof or rooms.relay_id} {port}")[:16]
            guard = rooms.guards[key] = Guard(self._files[key].load(), relay_name, rooms.limits)
            guard.own_hub = proof and members.digest(proof)
        self._saved_edits = {key: rooms.guards[key].members.edits for key in self._files}
        self._saving, self._save_is_due = asyncio.Lock(), asyncio.Event()
        self._questions: dict[asyncio.Task[None], Peer] = {}
        self._has_warned = False
        self._exchange = Exchange(rooms, self._take_snapshot)
        rooms.on_ask_members = self._take_question
        rooms.on_members_shared = self._exchange.take
        rooms.on_resynchronised = self._exchange.announce

    async def run(self) -> None:
        """Save the lists from time to time, until cancelled."""
        try:
            while True:
                try:
                    await asyncio.wait_for(self._save_is_due.wait(), self._limits.members_save_s)
                except TimeoutError:
                    self._note_who_is_here()
                    self._exchange.announce()
                self._save_is_due.clear()
                await self._save_all()
        finally:
            for task in self._questions:
                task.cancel()
            self._note_who_is_here()
            await self._save_all()

    async def redeem(self, invitation: str, token: str) -> None:
        """Trade an invitation's secret for the token that its holder has made, or raise."""
        invitation_id, guards = members.digest(invitation), self._rooms.guards
        key = next((k for k in self._files if invitation_id in guards[k].members.invitations), None)
        if key is None or not token.startswith(members.TOKEN_PREFIX):
            raise ForbiddenError(
                "It does not know that invitation. Copy the whole line again, or ask for a new one."
            )
        member_list, token_digest = guards[key].members, members.digest(token)
        member_list.redeem(invitation_id, token_digest, time.time())
        await self._exchange.listing(key)  # another machine may have been first, on another relay
        member_list.redeem(invitation_id, token_digest, time.time())
        try:
            await self._save(key)
        except SetupError:
            raise OverloadedError("The relay cannot save its members. Its log says why.") from None
        log.info("member_joined", member=member_list.invitations[invitation_id].name)

    def _take_question(self, room: Room, peer: Peer, asked: AskMembers) -> None:
        owner = peer.identity.owner
        if sum(p.identity.owner == owner for p in self._questions.values()) >= _QUESTIONS_PER_OWNER:
            _reply(room, peer, asked, OverloadedError("Too many questions at once. Retry soon."))
            return
        task = asyncio.create_task(self._answer(room, peer, asked))
        self._questions[task] = peer
        task.add_done_callback(self._questions.pop)

    async def _answer(self, room: Room, peer: Peer, asked: AskMembers) -> None:
        key = peer.identity.room_key
        try:
            if key not in self._files:
                raise BadRequestError("Only a room that its relay's RVS_TOKEN names has members.")
            if asked.change is None:
                listing = await self._exchange.listing(key)
            else:
                listing = await self._change(key, asked.change.read(SignedChange), peer)
            _reply(room, peer, asked, listing)
        except TokenroomError as error:
            _reply(room, peer, asked, error)
        if asked.change is not None:
            self._cut_off_revoked(key)

    async def _change(self, key: bytes, signed: SignedChange, asker: Peer) -> MemberListing:
        member_list, most = self._rooms.guards[key].members, self._limits.member_changes
        if not self._is_signed_by_operator(signed):
            raise ForbiddenError(
                "The relay does not know this operator's key. Run the command on the hub, or give "
                "the relay the public key in TOKENROOM_OPERATOR_KEYS."
            )
        if signed not in member_list:
            change = member_list.read(signed)
            if change.invite and len(member_list) >= most:  # a revocation always has room
                raise errors.overloaded("member_changes", most)
            member_list.add(signed)
            log.info(
                "members_changed",
                invited=change.invite and change.invite.name,
                revoked=[i.name for i in map(member_list.invitations.get, change.revoke) if i],
                shared_token_works=member_list.shared_token_works,
            )
        self._cut_off_revoked(key, but=asker)  # who may have revoked themselves, and awaits a reply
        listing = await self._exchange.listing(key)
        try:
            await self._save(key)
        except SetupError as error:
            raise SetupError(
                f"The change holds only until the relay restarts. {error.message}"
            ) from None
        return listing

    def _take_snapshot(self, key: bytes, snapshot: Snapshot) -> None:
        member_list = self._rooms.guards[key].members
        before = len(member_list), dict(member_list.claims)
        with contextlib.suppress(BadRequestError):
            member_list.merge(snapshot, self._is_signed_by_operator)
        if before != (len(member_list), member_list.claims):
            self._cut_off_revoked(key)
            self._save_is_due.set()
        if not self._has_warned and not all(signed in member_list for signed in snapshot.changes):
            self._has_warned = True
            fix = "Give this relay the operator's public key in TOKENROOM_OPERATOR_KEYS."
            log.warning("members_not_trusted", reason=f"A joined relay has other members. {fix}")

    def _is_signed_by_operator(self, signed: SignedChange) -> bool:
        signature, data = signed.signature or "", signed.signed_bytes
        return any(signing.is_signed_by(key, signature, data) for key in self._operator_keys)

    def _cut_off_revoked(self, key: bytes, but: Peer | None = None) -> None:
        if (room := self._rooms.by_key.get(key)) and (guard := self._rooms.guards.get(key)):
            for peer in list(room.peers):
                if peer is not but and not guard.admits(peer.identity):
                    room.drop(peer, CloseCode.REVOKED, "the operator has revoked this token")

    def _note_who_is_here(self) -> None:
        for key in self._files.keys() & self._rooms.by_key.keys():
            for peer in self._rooms.by_key[key].peers:
                if peer.member is not None:
                    self._rooms.guards[key].attendance.note_seen(peer)

    async def _save_all(self) -> None:
        for key in self._files:
            with contextlib.suppress(SetupError):
                await self._save(key)

    async def _save(self, key: bytes) -> None:
        member_list = self._rooms.guards[key].members
        async with self._saving:
            if (edits := member_list.edits) != self._saved_edits[key]:
                try:
                    await asyncio.to_thread(self._files[key].save, member_list.snapshot())
                except SetupError as error:
                    log.warning("members_not_saved", reason=error.message)
                    raise
                self._saved_edits[key] = edits


def _reply(
    room: Room, peer: Peer, asked: AskMembers, outcome: MemberListing | TokenroomError
) -> None:
    raw = RawOutcome.of(outcome)
    room.reply(peer, MembersReply(request_id=asked.request_id, to=asked.sender, outcome=raw))
