"""Downloads files from Hugging Face. Its library finds them, but cannot resume a download.

The library is slow to import, so other modules import this one only when they need it.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from tokenroom_boxagent.files import gguf_header, quant_choice, whisper_header
from tokenroom_boxagent.files.download_folder import SPARE_BYTES, partial_name
from tokenroom_boxagent.files.retry import Retries, TemporaryError, asked_wait_s
from tokenroom_boxagent.system.threads import Progress
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import KIB, MIB
from tokenroom_protocol.text import shorten

T = TypeVar("T")

_FIRST_READ_BYTES = 256 * KIB
_MOST_HEADER_BYTES = 128 * MIB
_LONGEST_WAIT_S = 600
_WAITING = " (waiting to try again)"


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    name: str
    size: int
    etag: str
    """The SHA-256 of a large file."""

    @property
    def sha256(self) -> str | None:
        return self.etag if re.fullmatch("[0-9a-f]{64}", self.etag) else None

    def path_in(self, folder: Path) -> Path:
        return folder / Path(self.name).name

    def partial_in(self, folder: Path) -> Path:
        return folder / partial_name(Path(self.name).name, self.etag)


def find_model(repo: str, quant: str | None, progress: Progress) -> list[RemoteFile]:
    """Return the files of a repository's model, the projector first."""
    return [describe(repo, name, progress) for name in _choose_files(repo, quant, progress)]


def find_model_once(repo: str, quant: str | None) -> list[RemoteFile]:
    """Like `find_model`, but a rate limit raises TemporaryError too."""
    return [describe(repo, name, None) for name in _choose_files(repo, quant, None)]


def _choose_files(repo: str, quant: str | None, progress: Progress | None) -> list[str]:
    request = partial(hub.model_info, repo, timeout=_timeout(constants.HF_HUB_ETAG_TIMEOUT))
    info = _with_retries(repo, request, progress)
    return quant_choice.choose(repo, quant, [file.rfilename for file in info.siblings or ()])


def describe(repo: str, name: str, progress: Progress | None) -> RemoteFile:
    timeout = _timeout(constants.HF_HUB_ETAG_TIMEOUT)
    request = partial(hub.get_hf_file_metadata, hub.hf_hub_url(repo, name), timeout=timeout)
    metadata = _with_retries(repo, request, progress)
    return RemoteFile(repo, name, metadata.size or 0, metadata.etag or "")


def read_header(file: RemoteFile, progress: Progress) -> bytes:
    """Return the first bytes of a model, as many as hold its header."""
    start = b""
    while len(start) < min(file.size, _MOST_HEADER_BYTES):
        progress(f"Reading the header of {file.name}", 0, 0)
        start += read_range(file, len(start), max(len(start), _FIRST_READ_BYTES), progress)
        if file.name.endswith(".bin") and not whisper_header.shape_in(start):
            raise SetupError(f"{file.name} is neither a GGUF model nor one for whisper.cpp.")
        if whisper_header.shape_in(start) or gguf_header.holds_header(start, file.name):
            return start
    raise SetupError(f"{file.name} is damaged: its header has no end.")


def read_range(file: RemoteFile, start: int, length: int, progress: Progress) -> bytes:
    """Read part of a file. The result is shorter only at the file's end."""
    end = min(start + length, file.size)

    def request() -> bytes:
        return b"".join(stream_range(file, start, end)) if start < end else b""

    return _with_retries(file.repo, request, progress, hub_has_answered=True)


def stream_range(file: RemoteFile, start: int, end: int) -> Generator[bytes, None, None]:
    """Yield the blocks of a range, from one request that is not retried."""
    with _plain_errors(file.repo), _request(file, f"{start}-{end - 1}") as (position, blocks):
        for block in blocks:
            yield block[max(start - position, 0) : end - position]
            position += len(block)
            if position >= end:
                return
    raise TemporaryError(f"The download of {file.name} broke off. Try again.")


def _with_retries(
    repo: str,
    request: Callable[[], T],
    progress: Progress | None,
    *,
    hub_has_answered: bool = False,
) -> T:
    """Retry a request. Before the hub has answered, only a rate limit is worth waiting for.

    Without `progress`, the wait could not be cancelled, so there is none.
    """
    retries = Retries()
    while True:
        try:
            with _plain_errors(repo):
                return request()
        except TemporaryError as error:
            may_pass = hub_has_answered or error.status == HTTPStatus.TOO_MANY_REQUESTS
            if progress is None or not may_pass:
                raise
            retries.wait(error, partial(progress, f"Downloading {repo}{_WAITING}", 0, 0))


def download(
    files: list[RemoteFile],
    folder: Path,
    progress: Progress,
    keep: Callable[[Path, Path], object] = Path.replace,
) -> None:
    """Download the files that `folder` lacks. `keep` gives each its name once it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [file for file in files if not file.path_in(folder).exists()]
    for file in missing:
        if (link := file.path_in(folder)).is_symlink():
            raise SetupError(f"{link} is a link to a file that is not there. Mend or delete it.")
    needed = sum(file.size - _size(file.partial_in(folder)) for file in missing)
    free = shutil.disk_usage(folder).free
    if missing and needed + SPARE_BYTES > free:
        raise SetupError(
            f"The download needs {needed / 1e9:.1f} GB but {folder} has {free / 1e9:.1f} GB free. "
            "Make room, or set TOKENROOM_MODEL_DIR to a larger disk."
        )
    task, total = f"Downloading {files[0].repo}", sum(file.size for file in files)
    done = total - sum(file.size for file in missing)

    def report(held: int, note: str) -> None:
        progress(task + note, min(done + held, total - 1), total)

    for file in missing:
        part = file.partial_in(folder)
        _fetch(file, part, report)
        _verify(file, part)
        keep(part, file.path_in(folder))
        done += file.size
    progress(task, total, total)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch(file: RemoteFile, part: Path, report: Callable[[int, str], None]) -> None:
    """Download a file into `part`, and resume after each temporary failure."""
    part.touch()
    retries, most_held = Retries(), _size(part)
    while _size(part) < file.size:
        try:
            with _plain_errors(file.repo):
                _fetch_rest(file, part, report)
        except TemporaryError as error:
            # Only new bytes count, or a server that ignores ranges could keep us here for ever.
            if (held := _size(part)) > most_held:
                retries, most_held = Retries(), held
            retries.wait(error, partial(report, held, _WAITING))


def _fetch_rest(file: RemoteFile, part: Path, report: Callable[[int, str], None]) -> None:
    # A range even from byte 0: the hub refuses to send a file of over 50 GB without one.
    with part.open("ab") as out, _request(file, f"{_size(part)}-") as (start, blocks):
        held = reported = out.truncate(start)
        for block in blocks:
            held += out.write(block)
            if held > file.size:
                break
            if held - reported >= MIB:
                report(reported := held, "")
        out.flush()
        os.fsync(out.fileno())
    if held < file.size:
        raise TemporaryError(f"The download of {file.name} keeps breaking off. Try again.")


@contextlib.contextmanager
def _request(file: RemoteFile, byte_range: str) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Request a range. Yield where the body starts, which is 0 if ignored, and its blocks."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity", "Range": f"bytes={byte_range}"}
    url, timeout = hub.hf_hub_url(file.repo, file.name), _timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT)
    session = hub.get_session()
    with session.stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        is_range = response.status_code == HTTPStatus.PARTIAL_CONTENT
        yield int(byte_range.partition("-")[0]) if is_range else 0, response.iter_bytes()


def _verify(file: RemoteFile, part: Path) -> None:
    is_intact = _size(part) == file.size
    if is_intact and file.sha256:
        with part.open("rb") as content:
            is_intact = hashlib.file_digest(content, "sha256").hexdigest() == file.etag
    if not is_intact:
        part.unlink()
        raise SetupError(f"The download of {file.name} was damaged on its way. Try again.")


def _timeout(configured: float) -> float:
    return min(configured, _LONGEST_WAIT_S)


@contextlib.contextmanager
def _plain_errors(repo: str) -> Iterator[None]:
    """Turn the library's errors into a SetupError, or a TemporaryError if a retry may help."""
    try:
        yield
    except SetupError:
        raise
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
