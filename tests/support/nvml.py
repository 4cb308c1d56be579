"""Stands in for the NVML library. It keeps the real module's errors and constants."""

from types import SimpleNamespace

import pynvml

GB = 10**9
_QUESTIONS = {
    "nvmlDeviceGetUUID": "uuid",
    "nvmlDeviceGetName": "name",
    "nvmlDeviceGetMemoryInfo": "memory",
    "nvmlDeviceGetUtilizationRates": "rates",
    "nvmlDeviceGetTemperature": "temperature",
    "nvmlDeviceGetPowerUsage": "milliwatts",
    "nvmlDeviceGetCudaComputeCapability": "capability",
}


def gpu(uuid, name="NVIDIA GeForce RTX 3090", total=24 * GB, used=0, **figures):
    memory = {"memory": SimpleNamespace(total=total, used=used)} if total else {}
    return {"uuid": uuid, "name": name, "capability": (8, 6), **memory, **figures}


def listing(cards):
    """What the scripted llama-server's CUDA backend lists for these cards."""
    lines = []
    for card in cards:
        memory = card.get("memory", SimpleNamespace(total=0, used=0))
        total, free = memory.total >> 20, (memory.total - memory.used) >> 20
        lines.append(f"  CUDA0: {card['name']} ({total} MiB, {free} MiB free) # {card['uuid']}\n")
    return "".join(lines)


def install(monkeypatch, cards, driver="570.211.01"):
    """A card that is None has fallen off the bus; `cards=None` means no driver."""

    def init():
        if cards is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def handle(index):
        if cards[index] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return cards[index]

    def answer(field):
        def ask(card, *_):
            if field not in card:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return card[field]

        return ask

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: driver)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    for function, field in _QUESTIONS.items():
        monkeypatch.setattr(pynvml, function, answer(field))
