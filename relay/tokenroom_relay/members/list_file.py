"""Stores a room's member list in the relay's home folder."""

from pathlib import Path

from filelock import FileLock

from tokenroom_common import storage
from tokenroom_common.os_errors import plain_reason
from tokenroom_protocol.errors import BadRequestError, SetupError
from tokenroom_relay.members.member_list import MemberList, Snapshot

_VERSION = 1
_LOCK_WAIT_S = 3
_IF_LOST = (
    "It held the room's members. Restore it from a backup. Or delete it: unless a joined relay "
    "has the list, every member then needs a new invitation, and the shared token works again."
)


class ListFile:
    def __init__(self, home: Path, room: str) -> None:
        self._room = room
        self._path = home / "members" / f"{room[:16]}.toml"

    def load(self) -> MemberList:
        members = MemberList(self._room)
        if content := storage.read_toml(self._path, _VERSION, if_lost=_IF_LOST):
            try:
                # Unchecked, so that a new operator's key undoes no revocation.
                members.merge(Snapshot.from_payload(content), is_trusted=lambda _: True)
            except BadRequestError as error:
                raise storage.DamagedFileError(
                    f"{self._path} is damaged. {error.message} {_IF_LOST}"
                ) from None
        elif self._path.is_file():
            raise storage.DamagedFileError(f"{self._path} is incomplete. {_IF_LOST}")
        return members

    def save(self, snapshot: Snapshot) -> None:
        """Add a snapshot to what is stored. Two relays may share a home folder."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(self._path.with_name("lock"), timeout=_LOCK_WAIT_S):
                stored = self.load()
                stored.merge(snapshot, is_trusted=lambda _: True)
                storage.write_toml(self._path, _VERSION, stored.snapshot().to_payload())
        except OSError as error:
            raise SetupError(f"Cannot write {self._path}: {plain_reason(error)}.") from None
