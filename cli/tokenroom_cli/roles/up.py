"""Runs all four roles in one process, joined by in-memory links, for `tokenroom up`."""

import asyncio
import contextlib
import shlex
from functools import partial

from tokenroom._room_backend import RoomBackend
from tokenroom_boxagent.files import sources
from tokenroom_boxagent.system.threads import run_in_thread
from tokenroom_bridge.service import BridgeService
from tokenroom_cli.home.hosted_room import read_room
from tokenroom_cli.output.terminal import command_name
from tokenroom_cli.roles.box import BoxRole
from tokenroom_cli.roles.event_loop import run_until_stopped
from tokenroom_cli.roles.gateway import GatewayRole
from tokenroom_cli.roles.relay import RelayRole
from tokenroom_cli.settings import GATEWAY_PORT, Settings
from tokenroom_common import setting_sources
from tokenroom_common.dial import display_url
from tokenroom_common.hostnames import is_loopback
from tokenroom_common.invitation_line import urls_for_others
from tokenroom_protocol.cards import CardState, ModelInfo
from tokenroom_protocol.errors import SetupError, UnreachableError
from tokenroom_protocol.frames import Role
from tokenroom_protocol.text import printable
from tokenroom_relay.memory import MemoryLink

_POLL_S = 0.05


def run_cluster(settings: Settings, *, with_box: bool) -> None:
    if (settings.models or settings.engines) and not with_box:
        raise SetupError("--no-box leaves no box for the models or engines. Drop one of the two.")
    if (joined := settings.home / setting_sources.JOINED_FILE).exists():
        raise SetupError(
            f"This machine has joined a room, and `up` would start another. Run `{command_name()} "
            f"box` or `gateway` instead, or leave the room by deleting {joined}."
        )
    gateway = GatewayRole(settings, beside_box=with_box)
    box = BoxRole(settings, "up") if with_box else None
    relay = RelayRole(settings, "--relay-port")

    async def finish() -> None:
        if settings.agents:  # a run that waits for a tool will need the box again
            await gateway.finish()
        await asyncio.gather(gateway.finish(), *([box.service.finish()] if box else []))

    run_until_stopped(_run(settings, relay, gateway, box), finish, settings.limits.drain_s)


async def _run(
    settings: Settings, relay: RelayRole, gateway: GatewayRole, box: BoxRole | None
) -> None:
    def link(role: Role) -> MemoryLink:
        return MemoryLink(relay.rooms, relay.tokens[0], role)

    room = RoomBackend(link(Role.CLIENTS), settings.limits)
    bridge = BridgeService(link(Role.BRIDGES), settings.limits, settings.home, settings.policy)
    urls = await run_in_thread(partial(_urls_for_invitations, settings, relay))
    async with asyncio.TaskGroup() as group:
        group.create_task(relay.run())
        group.create_task(bridge.run())
        group.create_task(
            gateway.run(
                room, needs_model=bool(box), console_link=link(Role.CLIENTS), relay_urls=urls
            )
        )
        if box is not None:
            group.create_task(box.run(link(Role.BOXES)))
        models = await _wait_until_ready(room, box)
        if relay.tunnel is not None:
            with contextlib.suppress(TimeoutError):  # the home works without its forwarder
                await asyncio.wait_for(relay.tunnel.tried.wait(), settings.limits.link_reply_s)
        welcome = partial(_welcome, settings, gateway.url, relay, box, models)
        print(await run_in_thread(welcome), flush=True)  # it reads the settings


def _urls_for_invitations(settings: Settings, relay: RelayRole) -> list[str]:
    """Return the running relay's addresses. The settings were loaded before it had any."""
    saved = urls_for_others(settings.model_copy(update={"rvs_url": [relay.pinned_url]}))
    return list(dict.fromkeys([*saved, *relay.far_urls]))  # the room file may be another relay's


async def _wait_until_ready(room: RoomBackend, box: BoxRole | None) -> list[ModelInfo]:
    """Wait until a request would be answered, and return the models."""
    while True:
        cards = box.service.box.report().models if box else []
        ready = {card.model for card in cards if card.state == CardState.READY}
        loading = any(card.state == CardState.LOADING for card in cards)
        if box is None or (box.service.has_initial_cards and not loading):
            with contextlib.suppress(UnreachableError):
                models = await room.models()
                if ready <= {model.model for model in models}:
                    return models
        await asyncio.sleep(_POLL_S)


def _welcome(
    settings: Settings, url: str, relay: RelayRole, box: BoxRole | None, models: list[ModelInfo]
) -> str:
    """Return the text that says that the cluster is ready at `url`, and what to try next."""
    command = command_name()
    room_file = settings.home / setting_sources.ROOM_FILE
    saved = read_room(settings.home)
    token_is_saved = saved.get("rvs_token") == relay.tokens[0]
    # Another terminal lacks our environment, so name each variable that the room file lacks.
    prefix = command if token_is_saved else f"RVS_TOKEN=... {command}"
    if not saved.get("rvs_url") == Settings.load().relay_urls == [relay.pinned_url]:
        prefix = f"RVS_URL={shlex.quote(relay.pinned_url)} {prefix}"
    listed = ", ".join(map(_described, models))
    lines = [
        "",
        "tokenroom is ready.",
        "",
        f"  OpenAI API  {url}/v1",
        f"  Console     {url}/",
        f"  Relay       {relay.url}",
        *(f"  Forwarder   {display_url(url)}" for url in relay.far_urls),
        f"  Room token  {f'kept in {room_file}' if token_is_saved else 'your RVS_TOKEN'}",
        f"  Models      {listed or 'none yet'}",
        "",
    ]
    if box and box.service.box.is_paused:
        lines += ["This machine's box is paused. To bring its models back:", f"  {command} resume"]
    elif chatting := [model for model in models if model.can("chat")]:
        choice = f"--model {shlex.quote(chatting[0].model)} " if len(chatting) > 1 else ""
        lines.append("Try, in another terminal:")
        lines.append(f'  {prefix} chat {choice}"What is the capital of France?"')
    elif any(model.can("transcription") for model in models):
        lines.append("Try, in another terminal:")
        lines.append(f"  curl {url}/v1/audio/transcriptions -F file=@RECORDING")
    else:
        lines.append("Add a model, in another terminal:")
        lines.append(f"  {prefix} {'load NAME SOURCE' if box else 'box --model NAME=SOURCE'}")
    default_url = f"http://127.0.0.1:{GATEWAY_PORT}"
    url_flag = "" if url == default_url else f" --url {shlex.quote(url)}"
    lines += ["", f"To manage models in the browser: {command} console{url_flag}"]
    if relay.far_urls or not is_loopback(settings.relay_host):
        lines += ["", f"To add a machine: {prefix} invite NAME"]
    if box and box.serves_starter:
        lines += [
            "",
            f"{sources.STARTER_NAME} is only a smoke test. To pin a serious model:",
            f"  {prefix} load qwen3-8b hf:Qwen/Qwen3-8B-GGUF:Q4_K_M",
        ]
    return "\n".join(map(printable, [*lines, ""]))


def _described(model: ModelInfo) -> str:
    about = "speech to text" if model.can("transcription") else f"context {model.ctx or 'unknown'}"
    return f"{model.model} ({about if model.is_loaded else model.rest or 'on demand'})"
