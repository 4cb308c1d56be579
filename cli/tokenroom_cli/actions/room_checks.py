"""Checks the room and each hop of the ways to it, for `tokenroom doctor`."""

import asyncio

from tokenroom import Client, ForbiddenError, TokenroomError
from tokenroom_cli.home import via
from tokenroom_cli.home.certificate import hub_certificate
from tokenroom_cli.output.checks import Report
from tokenroom_cli.settings import Settings
from tokenroom_common import ways
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import host_and_port
from tokenroom_common.invitation_line import urls_for_others
from tokenroom_common.relay_check import unjoined_relays
from tokenroom_common.signing import OperatorKey
from tokenroom_protocol.cards import ModelInfo
from tokenroom_relay.forwarding import tunnel
from tokenroom_relay.forwarding.via_line import ViaLine


def check_room(settings: Settings, report: Report) -> None:
    try:
        _ = settings.token
    except TokenroomError as error:
        report.fault("token", error.message)
        return
    if any(map(ways.is_far, settings.relay_urls)):
        _check_ways(settings, report)
    else:
        _check_relays(settings, report)
    try:
        if line := via.load(settings):
            _check_own_forwarder(settings, line, report)
    except TokenroomError as error:
        report.fault("forwarder", error.message)
    if OperatorKey.load(settings.home):
        report.add("ok", "operator", "This machine holds an operator's key.")
    elif not settings.operator_keys and not settings.trust_room:
        report.add("note", "operator", "A box here takes no orders without a key. See `invite`.")


def _check_relays(settings: Settings, report: Report) -> None:
    bridge_checked = False
    for url in settings.relay_urls:
        error = _refusal_at(settings, url)
        if error is None or isinstance(error, ForbiddenError):
            report.add("ok", "relay", display_url(url))
            _report_token(error, report)
        else:
            fix = " Start it, open its port, or correct RVS_URL."
            report.fault("relay", error.message + (fix if error.code == "unreachable" else ""))
        if error is None and not bridge_checked:
            bridge_checked = True
            _check_bridge(settings, url, report)
    if len(settings.relay_urls) > 1 and (fault := asyncio.run(unjoined_relays(settings))):
        report.fault("relays", fault)


def _check_ways(settings: Settings, report: Report) -> None:
    """Check the near and the far way. Away from home, it is no fault that the near one fails."""
    likely, unlikely = asyncio.run(ways.sort_by_reach(settings.relay_urls))
    errors = {url: _refusal_at(settings, url) for url in likely}
    working = [url for url, e in errors.items() if e is None or isinstance(e, ForbiddenError)]
    away = "That is usual away from the hub's LAN."
    for url in unlikely:
        report.add("note", "near way", f"Nothing answers at {display_url(url)}. {away}")
    for url, error in errors.items():
        subject = "far way" if ways.is_far(url) else "near way"
        if error is None or url in working:
            report.add("ok", subject, f"The hub answers at {display_url(url)}.")
        elif not ways.is_far(url):
            report.add(
                "note", subject, f"The hub is not what answers at {display_url(url)}. {away}"
            )
        elif any(map(ways.is_far, working)):
            report.add("note", subject, error.message)
        else:
            report.fault(subject, error.message)
    if not working:
        report.fault("way in use", "None works.")
        return
    way = "Far, through the forwarder" if ways.is_far(url := working[0]) else "Near, over the LAN"
    report.add("ok", "way in use", f"{way}: {display_url(url)}")
    _report_token(errors[url], report)
    if errors[url] is None:
        _check_bridge(settings, url, report)


def _check_own_forwarder(settings: Settings, line: ViaLine, report: Report) -> None:
    where = host_and_port(line.hosts[0], line.port)
    if not asyncio.run(tunnel.has_hub(line, settings.limits)):
        fix = "Start the hub here, or restart it if the line is newer."
        report.fault("forwarder", f"It answers at {where}, but no hub is attached. {fix}")
        return
    report.add("ok", "forwarder", f"A hub is attached to it at {where}.")
    if url := next(filter(ways.is_far, urls_for_others(settings)), None):
        if error := _refusal_at(settings, url):
            report.fault("far way", error.message)
        else:
            report.add("ok", "far way", f"This hub answers at {display_url(url)}.")
    if (certificate := hub_certificate(settings)) and (note := certificate.lacks(line.hosts)):
        report.add("note", "certificate", note)


def _client(settings: Settings, url: str) -> Client:
    return Client(url, settings.token, ca_file=settings.rvs_ca_file, limits=settings.limits)


def _refusal_at(settings: Settings, url: str) -> TokenroomError | None:
    try:
        _client(settings, url).close()
    except TokenroomError as error:
        return error
    return None


def _report_token(refusal: TokenroomError | None, report: Report) -> None:
    if refusal is None:
        report.add("ok", "token", "The relay admits it.")
    else:
        report.fault("token", refusal.message)


def _check_bridge(settings: Settings, url: str, report: Report) -> None:
    try:
        with _client(settings, url) as client:
            names = ", ".join(map(_name_and_rest, client.models()))
    except TokenroomError as error:
        report.fault("bridge", error.message)
    else:
        report.add("ok", "bridge", f"It lists {names}." if names else "It has no model yet.")


def _name_and_rest(model: ModelInfo) -> str:
    return f"{model.model} ({model.shown_state})" if model.rest or model.asleep else model.model
