"""Stands in for the NVML library. It keeps the real module's errors and constants."""

import itertools
from types import SimpleNamespace

import pynvml

from tokenroom_boxagent.hardware import nvidia_meter

GB = 10**9
_CLOCK = itertools.count(1)
_QUESTIONS = {
    "nvmlDeviceGetUUID": "uuid",
    "nvmlDeviceGetName": "name",
    "nvmlDeviceGetMemoryInfo": "memory",
    "nvmlDeviceGetUtilizationRates": "rates",
    "nvmlDeviceGetTemperature": "temperature",
    "nvmlDeviceGetPowerUsage": "milliwatts",
    "nvmlDeviceGetCudaComputeCapability": "capability",
    "nvmlDeviceGetClockInfo": "mhz",
    "nvmlDeviceGetMaxClockInfo": "top_mhz",
}


def gpu(uuid, name="NVIDIA GeForce RTX 3090", total=24 * GB, used=0, **figures):
    memory = {"memory": SimpleNamespace(total=total, used=used)} if total else {}
    return {"uuid": uuid, "name": name, "capability": (8, 6), **memory, **figures}


def process(pid, load=0, memory=0, draws=False):
    """An entry for a card's `processes`. A card without that list tells nothing by process."""
    return SimpleNamespace(pid=pid, smUtil=load, usedGpuMemory=memory, draws=draws)


def listing(cards):
    """What the scripted llama-server's CUDA backend lists for these cards."""
    lines = []
    for card in cards:
        memory = card.get("memory", SimpleNamespace(total=0, used=0))
        total, free = memory.total >> 20, (memory.total - memory.used) >> 20
        lines.append(f"  CUDA0: {card['name']} ({total} MiB, {free} MiB free) # {card['uuid']}\n")
    return "".join(lines)


def _answer(field):
    def ask(card, *_):
        if field not in card:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if isinstance(card[field], Exception):
            raise card[field]
        return card[field]

    return ask


def _running(draws):
    return lambda card: [p for p in _answer("processes")(card) if p.draws == draws]


def _samples(card, since_us):
    now_us = card.get("sampled_at_us") or next(_CLOCK)
    busy = [p for p in _answer("processes")(card) if p.smUtil and now_us > since_us]
    if not busy:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return [SimpleNamespace(pid=p.pid, smUtil=p.smUtil, timeStamp=now_us) for p in busy]


def install(monkeypatch, cards, driver="570.211.01", same_pids=True):
    """A card that is None has fallen off the bus; `cards=None` means no driver."""

    def init():
        if cards is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def handle(index):
        if cards[index] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return cards[index]

    def by_uuid(uuid):
        for card in cards:
            if card and card["uuid"] == uuid:
                return card
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr(nvidia_meter, "shares_pids_with_driver", lambda: same_pids)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", _running(draws=False))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", _running(draws=True))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", _samples)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    for function, field in _QUESTIONS.items():
        monkeypatch.setattr(pynvml, function, _answer(field))
