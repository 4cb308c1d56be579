"""The files through which a machine's owner pauses its box, without the room or any key.

Whoever pauses or resumes writes the wish. The box follows it, and answers with a receipt.
"""

import secrets
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tokenroom_common import storage

WISH_FILE, _RECEIPT_FILE = "pause.toml", "pause-receipt.toml"
_VERSION = 1
_IF_LOST = "`tokenroom pause` or `resume` writes it anew."


class Wish(BaseModel):
    paused: bool = False
    id: str = ""


class Receipt(BaseModel):
    id: str = ""
    """Of the wish that it answers."""
    message: str = ""
    is_final: bool = False


def write_wish(folder: Path, *, paused: bool) -> Wish:
    wish = Wish(paused=paused, id=secrets.token_hex(8))
    storage.write_toml(folder / WISH_FILE, _VERSION, wish.model_dump(), mode=0o644)
    return wish


def read_wish(folder: Path) -> Wish:
    path = folder / WISH_FILE
    try:
        return Wish.model_validate(storage.read_toml(path, _VERSION, if_lost=_IF_LOST))
    except ValidationError:
        raise storage.DamagedFileError(f"{path} is damaged. {_IF_LOST}") from None


def write_receipt(folder: Path, receipt: Receipt) -> None:
    storage.write_toml(folder / _RECEIPT_FILE, _VERSION, receipt.model_dump())


def read_receipt(folder: Path) -> Receipt:
    try:
        return Receipt.model_validate(storage.read_toml(folder / _RECEIPT_FILE, _VERSION))
    except (ValidationError, storage.DamagedFileError):
        return Receipt()  # the box will write a new one
