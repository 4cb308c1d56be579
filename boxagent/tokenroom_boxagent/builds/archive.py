"""Unpacks a release's archive, and refuses one that reaches outside its folder.

tarfile's own `data` filter would do, but Python has it only from 3.11.4.
"""

import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import printable, shorten

_MOST_BYTES = 16 * 10**9
_MOST_MEMBERS = 20_000


def unpack(archive: Path, folder: Path, name: str) -> None:
    """Put the contents of the archive's top folder into `folder`. `name` is for messages."""
    links: dict[Path, str] = {}
    unpacked_bytes = 0
    try:
        with tarfile.open(archive, "r:gz") as tar:
            for count, member in enumerate(tar):
                unpacked_bytes += member.size
                if unpacked_bytes > _MOST_BYTES or count > _MOST_MEMBERS:
                    raise SetupError(f"{name} unpacks to far more than any build")
                target = _target(member.name, folder, name)
                if member.issym():
                    links[target] = member.linkname
                elif member.isfile() or member.islnk():
                    _write(tar, member, target)
                elif not member.isdir():
                    raise _outside(name, member.name)
    except (tarfile.TarError, EOFError, KeyError, zlib.error):
        raise SetupError(f"{name} is not a whole archive") from None
    # The links come last, so that no file is written through one.
    for link, pointed_at in links.items():
        _target(f"top/{link.relative_to(folder)}", folder, name)
        if link.exists():  # a later entry was meant to be written through it
            raise _outside(name, str(link.relative_to(folder)))
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(pointed_at)
    for link in links:
        if not _is_inside(link, folder):
            raise _outside(name, str(link.relative_to(folder)))


def _target(member_name: str, folder: Path, name: str) -> Path:
    path = PurePosixPath(member_name)
    target = folder.joinpath(*path.parts[1:])
    if path.is_absolute() or ".." in path.parts or not _is_inside(target, folder):
        raise _outside(name, member_name)
    return target


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    if (content := tar.extractfile(member)) is None:
        raise tarfile.TarError
    target.parent.mkdir(parents=True, exist_ok=True)
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file)
        file.flush()
        os.fsync(file.fileno())
    target.chmod(0o755 if member.mode & 0o100 else 0o644)


def _outside(name: str, member_name: str) -> SetupError:
    return SetupError(f"{name} reaches outside its folder, with {printable(shorten(member_name))}")
