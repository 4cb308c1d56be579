"""Downloads from Hugging Face. Its library finds the files; it cannot resume, so we fetch them."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tokenroom_boxagent.files.retry import Retries, TemporaryError, asked_wait_s
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

T = TypeVar("T")

_BLOCK_BYTES = 1024 * 1024
_LONGEST_WAIT_S = 600
_SPARE_BYTES = 64 * 1024 * 1024
_WAITING = "waiting to try again"


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    name: str
    size: int
    etag: str
    """The SHA-256 of a large file."""


def list_files(repo: str, progress: Progress = lambda *_: None) -> list[str]:
    timeout = _timeout(constants.HF_HUB_ETAG_TIMEOUT)
    info = _look_up(repo, lambda: hub.model_info(repo, timeout=timeout), progress)
    return [sibling.rfilename for sibling in info.siblings or ()]


def describe(repo: str, name: str, progress: Progress = lambda *_: None) -> RemoteFile:
    timeout = _timeout(constants.HF_HUB_ETAG_TIMEOUT)
    metadata = _look_up(
        repo,
        lambda: hub.get_hf_file_metadata(hub.hf_hub_url(repo, name), timeout=timeout),
        progress,
    )
    return RemoteFile(repo, name, metadata.size or 0, metadata.etag or "")


def _look_up(repo: str, ask: Callable[[], T], progress: Progress) -> T:
    """Waits out a rate limit. Any other failure may mean that there is no network at all."""
    retries = Retries()
    while True:
        try:
            with _explained(repo):
                return ask()
        except TemporaryError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            for _ in retries.wait(error):
                progress(f"Downloading {repo} ({_WAITING})", 0, 0)


def read_range(
    file: RemoteFile, start: int, length: int, progress: Progress = lambda *_: None
) -> bytes:
    """Reads part of a file. The result is shorter only at the file's end."""
    retries = Retries()
    while True:
        try:
            return _read_range_once(file, start, length)
        except TemporaryError as error:
            for _ in retries.wait(error):
                progress(f"Downloading {file.repo} ({_WAITING})", 0, 0)


def _read_range_once(file: RemoteFile, start: int, length: int) -> bytes:
    end = min(start + length, file.size)
    if start >= end:
        return b""
    data = bytearray()
    with _request(file, f"{start}-{end - 1}") as (position, blocks):
        for block in blocks:
            data += block[max(start - position, 0) : end - position]
            position += len(block)
            if position >= end:
                return bytes(data)
    raise TemporaryError(f"The download of {file.name} broke off. Try again.")


def download(
    files: list[RemoteFile],
    folder: Path,
    progress: Progress,
    keep: Callable[[Path, Path], object] = Path.replace,
) -> None:
    """Puts each file into `folder` under its base name. A file appears only once it is whole.

    `keep` gives a finished file its name.
    """
    folder.mkdir(parents=True, exist_ok=True)
    missing = [file for file in files if not (folder / Path(file.name).name).exists()]
    for file in missing:
        if (link := folder / Path(file.name).name).is_symlink():
            raise SetupError(f"{link} is a link to a file that is not there. Mend or delete it.")
    needed = sum(file.size - _size(_partial(file, folder)) for file in missing)
    free = shutil.disk_usage(folder).free
    if missing and needed + _SPARE_BYTES > free:
        raise SetupError(
            f"The download needs {needed / 1e9:.1f} GB but {folder} has {free / 1e9:.1f} GB free. "
            "Make room, or set TOKENROOM_MODEL_DIR to a larger disk."
        )
    task, total = f"Downloading {files[0].repo}", sum(file.size for file in files)
    done = total - sum(file.size for file in missing)
    for file in missing:
        for received, is_waiting in _fetch(file, _partial(file, folder)):
            shown = f"{task} ({_WAITING})" if is_waiting else task
            progress(shown, min(done + received, total - 1), total)
        _verify(file, _partial(file, folder))
        keep(_partial(file, folder), folder / Path(file.name).name)
        done += file.size
    progress(task, total, total)


def _partial(file: RemoteFile, folder: Path) -> Path:
    # Named by content, so that a file that changed on the hub is not continued.
    version = hashlib.sha256(file.etag.encode()).hexdigest()[:12]
    return folder / f".{Path(file.name).name}.{version}.part"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(file: RemoteFile, partial: Path) -> Iterator[tuple[int, bool]]:
    """Yields the bytes held so far, and whether it is waiting to try again."""
    partial.touch()
    retries, most_held = Retries(), _size(partial)
    while _size(partial) < file.size:
        try:
            for held in _fetch_rest(file, partial):
                yield held, False
        except TemporaryError as error:
            # Only new bytes count, or a server that ignores ranges could keep us here for ever.
            if (held := _size(partial)) > most_held:
                retries, most_held = Retries(), held
            for _ in retries.wait(error):
                yield held, True


def _fetch_rest(file: RemoteFile, partial: Path) -> Iterator[int]:
    # A range even from byte 0: the hub refuses to send a file of over 50 GB without one.
    with partial.open("ab") as out, _request(file, f"{_size(partial)}-") as (start, blocks):
        held = reported = out.truncate(start)
        for block in blocks:
            held += out.write(block)
            if held > file.size:
                break
            if held - reported >= _BLOCK_BYTES:
                yield (reported := held)
        out.flush()
        os.fsync(out.fileno())
    if held < file.size:
        raise TemporaryError(f"The download of {file.name} keeps breaking off. Try again.")


@contextlib.contextmanager
def _request(file: RemoteFile, byte_range: str) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Gives where in the file the answer starts, which is 0 if ranges are ignored, and its body."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={byte_range}"}
    url, timeout = hub.hf_hub_url(file.repo, file.name), _timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with (
        _explained(file.repo),
        hub.get_session().stream(
            "GET", url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response,
    ):
        hf_raise_for_status(response)
        is_range = response.status_code == HTTPStatus.PARTIAL_CONTENT
        yield int(byte_range.partition("-")[0]) if is_range else 0, response.iter_bytes()


def _verify(file: RemoteFile, partial: Path) -> None:
    sound = _size(partial) == file.size
    if sound and re.fullmatch("[0-9a-f]{64}", file.etag):
        with partial.open("rb") as content:
            sound = hashlib.file_digest(content, "sha256").hexdigest() == file.etag
    if not sound:
        partial.unlink()
        raise SetupError(f"The download of {file.name} was damaged on its way. Try again.")


def _timeout(configured: float) -> float:
    return min(configured, _LONGEST_WAIT_S)


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library's HTTP client, and so its errors, vary by release
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise SetupError(
                f"Hugging Face does not give out {repo} (HTTP {status}). Check the name; "
                "for a private or gated model, set HF_TOKEN."
            ) from None
        if isinstance(error, OSError) and error.errno and status is None:
            raise  # our disk, not their network
        cause = shorten(str(error).strip().partition("\n")[0] or type(error).__name__)
        failed = f"Could not download {repo} from Hugging Face: {cause.rstrip('.')}."
        if status is None:
            raise TemporaryError(f"{failed} Check the network.") from None
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            fix = "Try again later, or set HF_TOKEN for a higher rate limit."
        elif status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT:
            fix = "Try again later."
        else:
            raise SetupError(f"{failed} Check the name, and any proxy.") from None
        raise TemporaryError(f"{failed} {fix}", status, asked_wait_s(response.headers)) from None
