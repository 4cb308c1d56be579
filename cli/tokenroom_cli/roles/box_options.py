"""Converts the settings into the option objects that the box agent takes."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from tokenroom_boxagent.builds.search import BuildOptions
from tokenroom_boxagent.files.model_folders import ModelFolders, OtherFolder, usual_folders
from tokenroom_boxagent.managed.launch_planner import EngineOptions
from tokenroom_boxagent.rest.sleep import SleepOptions
from tokenroom_boxagent.system.suspend import sleep_command
from tokenroom_cli.home.box_folder import state_folder
from tokenroom_cli.settings import LLAMA_RELEASES, WHISPER_RELEASES, Settings


def build_options(settings: Settings) -> BuildOptions:
    releases = None if settings.llama_releases == "off" else settings.llama_releases
    # A box that is kept away from GitHub for one engine stays away for the other.
    for_whisper = settings.whisper_releases or (
        WHISPER_RELEASES if releases == LLAMA_RELEASES else "off"
    )
    return BuildOptions(
        settings.cache.absolute(),
        settings.llama_server,
        releases,
        settings.whisper_server,
        None if for_whisper == "off" else for_whisper,
    )


def engine_options(settings: Settings) -> EngineOptions:
    return EngineOptions(
        model_folders(settings),
        ctx=settings.ctx,
        slots=settings.slots,
        threads=settings.threads,
        cpu_cards=settings.cpu_cards,
        allow_spill=settings.allow_spill,
    )


def sleep_options(settings: Settings, *, hosts_hub: bool) -> SleepOptions | None:
    if settings.sleep_after is None:
        return None
    urls = settings.relay_urls
    hosts = ["127.0.0.1"] if hosts_hub else [urlsplit(url).hostname or "" for url in urls]
    return SleepOptions(settings.sleep_after, sleep_command(settings.sleep_command), hosts)


def model_folders(settings: Settings) -> ModelFolders:
    others = usual_folders(os.environ) if settings.find_models else []
    paths = (Path(os.path.normpath(path.absolute())) for path in settings.model_paths)
    others += [OtherFolder(str(path), path) for path in paths]
    return ModelFolders(settings.model_folder, tuple(others), state_folder(settings).absolute())
