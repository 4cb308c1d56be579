"""Chooses a model's files among those of a repository, by their names."""

import re
from enum import IntEnum
from pathlib import PurePosixPath

from tokenroom_boxagent.files import model_files
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.text import shorten

DEFAULT_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0")

# The draft heads that llama.cpp's downloader knows. It also skips projectors and imatrix data.
_DRAFT_HEAD = re.compile(r"(?<![a-z0-9])(mtp|eagle3|dflash|dspark)(?![a-z0-9])", re.IGNORECASE)
_WHISPER_FILE = re.compile(r"(?!\.).*(ggml|whisper).*\.bin", re.IGNORECASE)
_INTEGER_QUANT = re.compile(r"(?<![a-z0-9])[it]?q\d_", re.IGNORECASE)


class _Kind(IntEnum):
    """What a file's name suggests, the likeliest model first."""

    MODEL = 0
    MAYBE_MODEL = 1
    """Such as `big-MTP-Q4_K_M.gguf`, which is usually a model with its draft head built in."""
    DRAFT_HEAD = 2
    IMATRIX = 3


def has_quant(name: str, quant: str) -> bool:
    # Q4_K must not match Q4_K_M, nor F16 match BF16.
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", name, re.IGNORECASE))


def choose(repo: str, quant: str | None, names: list[str]) -> list[str]:
    """Return the files to download. The weights come last, so that they mark a whole download."""
    if whisper_file := choose_whisper(repo, quant, names):
        return [whisper_file]
    parts = {
        n: files for n, files in model_files.group_parts(names).items() if _kind(n) != _Kind.IMATRIX
    }
    if not parts:
        raise SetupError(f"{repo} has no GGUF file. Look for a repository named *-GGUF.")
    chosen = _by_quant(list(parts), quant) if quant else _by_default(list(parts))
    if chosen is None:
        offered = shorten(", ".join(map(_label, sorted(parts, key=_kind))), 600)
        raise SetupError(
            f"{repo} has no {quant or 'usual'} quant. Name one as hf:{repo}:QUANT, or a file as "
            f"hf:{repo}:NAME; it has {offered}."
        )
    if _kind(chosen) == _Kind.DRAFT_HEAD and chosen not in _likeliest(list(parts)):
        projectors = []  # they belong to the repository's model
    else:
        projectors = sorted(
            filter(model_files.is_projector, names), key=lambda n: not has_quant(n, "F16")
        )
    return projectors[:1] + parts[chosen]


def choose_whisper(repo: str, quant: str | None, names: list[str]) -> str | None:
    """Return the file for whisper.cpp that is meant, such as ggml-base.en.bin for `base.en`."""
    files = {
        PurePosixPath(name).stem.lower().removeprefix("ggml-"): name
        for name in sorted(names, key=len, reverse=True)
        if _WHISPER_FILE.fullmatch(PurePosixPath(name).name)
    }
    wanted = (quant or "").lower().removeprefix("ggml-").removesuffix(".bin")
    if wanted in files:
        return files[wanted]
    if not files or model_files.group_parts(names):
        return None
    matches = [name for name in files.values() if not quant or has_quant(name, quant)]
    if len(matches) == 1:
        return matches[0]
    offered = shorten(", ".join(sorted(files)), 800)
    raise SetupError(f"Name one of the models of {repo}, as hf:{repo}:NAME. It has {offered}.")


def _kind(name: str) -> _Kind:
    path = PurePosixPath(name)
    if "imatrix" in path.name.lower():
        # Some publishers put the word into the names of models that were quantised with one.
        return _Kind.MAYBE_MODEL if _INTEGER_QUANT.search(path.name) else _Kind.IMATRIX
    if mark := _DRAFT_HEAD.search(path.name):
        may_be_built_in = mark[1] == "MTP" and mark.start() > 0 and path.parent.name != "MTP"
        return _Kind.MAYBE_MODEL if may_be_built_in else _Kind.DRAFT_HEAD
    return _Kind.MODEL


def _likeliest(names: list[str]) -> list[str]:
    best = min(map(_kind, names), default=None)
    return [name for name in names if _kind(name) == best]


def _by_quant(names: list[str], quant: str) -> str | None:
    matches = [name for name in names if has_quant(name, quant)]
    if named := [name for name in matches if PurePosixPath(name).stem.lower() == quant.lower()]:
        return min(named, key=len)
    if _DRAFT_HEAD.search(quant):  # such as `hf:org/repo:eagle3`
        return _by_default(matches)
    if any(_kind(name) != _Kind.DRAFT_HEAD for name in names):
        matches = [name for name in matches if _kind(name) != _Kind.DRAFT_HEAD]
    return min(_likeliest(matches), key=len, default=None)


def _by_default(names: list[str]) -> str | None:
    names = _likeliest(names)
    for quant in DEFAULT_QUANTS:
        if matches := [name for name in names if has_quant(name, quant)]:
            return min(matches, key=len)
    return names[0] if len(names) == 1 else None


def _label(name: str) -> str:
    stem = PurePosixPath(name).stem
    return f"{stem} (a draft head)" if _kind(name) == _Kind.DRAFT_HEAD else stem
