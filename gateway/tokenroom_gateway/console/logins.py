"""Logs the operator in to the console, and keeps the sessions.

A session has two halves, and a request needs both. The cookie is hidden from scripts, but a
browser also sends it to every other port of this host. The proof is kept by the page, where only
this very origin can read it.
"""

import hashlib
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from tokenroom_common.signing import OperatorKey
from tokenroom_gateway.access import is_own_page, scheme_of
from tokenroom_gateway.console import login_codes
from tokenroom_gateway.http_errors import HttpError
from tokenroom_gateway.reply import json_response
from tokenroom_protocol.errors import SetupError
from tokenroom_protocol.limits import Limits

_MAX_SESSIONS = 32
_MAX_USED_CODES = 1024
_CLOCK_SLACK_S = 60
_RETRY_ADVICE = "Run the command above for a new one."


@dataclass(frozen=True)
class _Session:
    key: OperatorKey
    ends_at: float


class Logins:
    def __init__(self, home: Path, limits: Limits) -> None:
        self._home = home
        self._limits = limits
        self._sessions: dict[bytes, _Session] = {}
        self._used_codes: dict[str, float] = {}
        self._valid_after = time.time()
        """Codes made before this time are refused, since we cannot know whether they were used."""

    @property
    def key(self) -> OperatorKey | None:
        """The operator's key. It is read each time, since it may change while we run."""
        try:
            return OperatorKey.load(self._home)
        except SetupError:  # `tokenroom console` says what is wrong with the file
            return None

    def key_for(self, request: Request) -> OperatorKey | None:
        """Return the operator's key if the request comes from a page that is logged in."""
        session = self._sessions.get(_session_id(request))
        if session is None or time.time() >= session.ends_at or not is_own_page(request.headers):
            return None
        return session.key if session.key == self.key else None

    async def log_in(self, request: Request) -> Response:
        key, now = self.key, time.time()
        if key is None:
            raise _refusal(
                "This gateway does not hold the operator's key. Use the one on the operator's "
                "machine, or join this machine with `tokenroom invite --operator`."
            )
        self._use_code(key, _credential(request), now)
        cookie, proof = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        lasts_s = self._limits.login_session_s
        self._sessions[_digest(cookie, proof)] = _Session(key, now + lasts_s)
        if len(self._sessions) > _MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return _with_cookie(json_response({"proof": proof}), request, cookie, lasts_s)

    async def log_out(self, request: Request) -> Response:
        self._sessions.pop(_session_id(request), None)
        return _with_cookie(json_response({}), request, "", 0)

    def _use_code(self, key: OperatorKey, code: str, now: float) -> None:
        made_at = login_codes.made_at(key, code)
        if made_at is None:
            raise _refusal(
                "That is not a login code of this gateway's operator. An API key is not enough: "
                "run the command above on the gateway's machine."
            )
        if made_at > now + _CLOCK_SLACK_S:
            raise _refusal("That code was made in this gateway's future. Set both clocks.")
        if code in self._used_codes:
            raise _refusal(f"That code has been used. {_RETRY_ADVICE}")
        if made_at <= max(self._valid_after, now - self._limits.login_code_s):
            raise _refusal(f"That code has expired, or is older than this gateway. {_RETRY_ADVICE}")
        self._used_codes[code] = made_at
        if len(self._used_codes) > _MAX_USED_CODES:
            oldest = self._used_codes.pop(next(iter(self._used_codes)))
            self._valid_after = max(self._valid_after, oldest)


def _refusal(message: str) -> HttpError:
    return HttpError(403, "login_refused", message)


def _credential(request: Request) -> str:
    """Return the code or proof. It is in Authorization, which proxies keep out of their logs."""
    scheme, _, credential = request.headers.get("authorization", "").partition(" ")
    return credential.strip() if scheme == "Operator" else ""


def _session_id(request: Request) -> bytes:
    return _digest(request.cookies.get(_cookie_name(request), ""), _credential(request))


def _digest(cookie: str, proof: str) -> bytes:
    return hashlib.sha256(f"{cookie}\n{proof}".encode()).digest()


def _cookie_name(request: Request) -> str:
    """Return a name with the port in it, since gateways on one host share the browser's cookies."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"tokenroom_operator_{port if port.isascii() and port.isdigit() else ''}".rstrip("_")


def _with_cookie(response: Response, request: Request, value: str, lasts_s: float) -> Response:
    response.set_cookie(
        _cookie_name(request),
        value,
        max_age=round(lasts_s),
        secure=scheme_of(request) == "https",
        httponly=True,
        samesite="strict",
    )
    return response
