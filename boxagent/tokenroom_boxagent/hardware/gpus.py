"""Matches the GPUs that llama-server lists with those that the vendors' tools report."""

import itertools
import re
from dataclasses import dataclass, replace

from tokenroom_protocol.commands import Device
from tokenroom_protocol.limits import MIB

_LISTED = re.compile(r"^ *([A-Za-z]+)(\d*): (.+?) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_MAKE_OF_BACKEND = {"CUDA": "nvidia", "ROCm": "amd", "HIP": "amd", "MTL": "apple", "Metal": "apple"}
_NOT_GPUS = ("BLAS", "CPU", "RPC")
_MAKE_IN_NAME = {
    "nvidia": r"NVIDIA|GeForce|Quadro|Tesla|NVK",
    "amd": r"AMD|Radeon|RADV",
    "intel": r"Intel",
    "apple": r"Apple",
}
# The list does not say which GPUs are integrated, but their names do.
_INTEGRATED = re.compile(
    r"Graphics|\b\d{3}M\b|\b1[34]0[VT]\b|Raphael|Phoenix|Rembrandt|Cezanne|Renoir|Granite Ridge"
)
_DISCRETE = re.compile(r"\b(RX (?!Vega)|Pro |[AB]\d{3}M?\b|Instinct)|NAVI|GFX12|GFX110[0-2]")
_DRIVER_SUFFIX = re.compile(r"\s*\((?!R\)|TM\)|tm\))[^()]*\)$")


@dataclass(frozen=True)
class ListedDevice:
    """One line of `llama-server --list-devices`."""

    backend: str
    label: str
    """What `--device` takes, such as Vulkan1."""
    name: str
    memory_total: int
    """In bytes; 0 if the engine does not know."""
    memory_free: int

    @property
    def make(self) -> str:
        named = (make for make, words in _MAKE_IN_NAME.items() if re.search(words, self.name))
        return _MAKE_OF_BACKEND.get(self.backend) or next(named, "other")

    @property
    def is_native(self) -> bool:
        """Whether it runs through its vendor's own backend."""
        return self.backend in _MAKE_OF_BACKEND

    @property
    def is_integrated(self) -> bool:
        return _is_integrated(self.make, self.name)

    @property
    def plain_name(self) -> str:
        """The name without the driver, which Vulkan adds in brackets."""
        return _DRIVER_SUFFIX.sub("", self.name)


@dataclass(frozen=True)
class Gpu:
    """A GPU that the engine can use."""

    device: Device
    listed: ListedDevice
    name_key: str
    """Stands in for a UUID: its name, and its position among the GPUs of that name."""
    has_tool: bool
    """Whether a vendor's tool knows it too."""
    has_listed_memory: bool = True
    """Whether its memory in use comes from the engine's list, which is read seldom."""

    @property
    def is_dedicated(self) -> bool:
        """Whether a model that names no card should go to it rather than to the CPU."""
        return self.has_tool or not self.listed.is_integrated


def parse_listing(output: str) -> list[ListedDevice]:
    """Parse `--list-devices`. If two backends list a GPU, keep only its vendor's own."""
    listed = [
        ListedDevice(backend, backend + number, name, int(total) * MIB, int(free) * MIB)
        for backend, number, name, total, free in _LISTED.findall(output)
        if backend not in _NOT_GPUS
    ]
    native_makes = {device.make for device in listed if device.is_native}
    return [device for device in listed if device.is_native or device.make not in native_makes]


def _is_integrated(make: str, name: str) -> bool:
    is_named_so = bool(_INTEGRATED.search(name)) and not _DISCRETE.search(name)
    return make in ("amd", "intel") and is_named_so


def combine(listed: list[ListedDevice], known: list[Device], hidden: list[Device]) -> list[Gpu]:
    """Return the GPUs that the engine has `listed`, with what the vendors' tools add.

    `known` are the tools' cards, and `hidden` those that the user keeps from us. A known card keeps
    its tool's number and UUID, which stored pins name.
    """
    # Vulkan lists the hidden cards too, and they count when namesakes are paired in order.
    everyone = sorted([*known, *hidden], key=_by_number)
    partners = _pair([d for d in listed if d.is_native], known)
    partners |= _pair([d for d in listed if not d.is_native], everyone)
    free_ids = (str(n) for n in itertools.count() if all(str(n) != d.id for d in everyone))
    gpus = []
    for entry in sorted(listed, key=lambda d: d.is_integrated):
        namesakes = [other for other in listed if other.plain_name == entry.plain_name]
        slug = "-".join(re.findall("[a-z0-9]+", entry.plain_name.lower()))[:100]
        name_key = f"{slug}-{namesakes.index(entry)}"
        if (partner := partners.get(entry.label)) is None:
            device = Device(
                id=next(free_ids), kind=entry.make, name=entry.plain_name, uuid=name_key
            )
            gpus.append(Gpu(_with_memory(device, entry), entry, name_key, has_tool=False))
        elif partner not in hidden:
            # Where the GPU shares the RAM, only the engine knows how much of it the GPU may use.
            from_list = partner.memory_total is None or entry.is_integrated
            if from_list:
                partner = _with_memory(partner, entry)
            elif partner.kind == "apple":  # Metal counts only the memory of the process that asks
                free = min(partner.memory_free or 0, entry.memory_total)
                partner = _with_memory(partner, replace(entry, memory_free=free))
            gpus.append(Gpu(partner, entry, name_key, has_tool=True, has_listed_memory=from_list))
    return sorted(gpus, key=lambda gpu: (gpu.listed.is_integrated, _by_number(gpu.device)))


def _by_number(device: Device) -> tuple[int, str]:
    return len(device.id), device.id  # so that 10 comes after 9


def _with_memory(device: Device, entry: ListedDevice) -> Device:
    if not entry.memory_total:
        return device
    used = max(entry.memory_total - entry.memory_free, 0)
    return device.model_copy(update={"memory_total": entry.memory_total, "memory_used": used})


def _pair(listed: list[ListedDevice], known: list[Device]) -> dict[str, Device]:
    """Find each listed device among the tools' cards by likeness, as the list has no UUIDs."""
    candidates = [
        (_distance(entry, device), row, column)
        for row, entry in enumerate(listed)
        for column, device in enumerate(known)
        if device.kind == entry.make
    ]
    partners: dict[str, Device] = {}
    for (unlike, _), row, column in sorted(candidates):  # equals pair up in order
        label, device = listed[row].label, known[column]
        if unlike < _UNRELATED and label not in partners and device not in partners.values():
            partners[label] = device
    return partners


_SAME_NAME, _SAME_NUMBER, _SAME_CLASS, _UNRELATED = range(4)


def _distance(entry: ListedDevice, device: Device) -> tuple[int, int]:
    """Rate how much two descriptions differ: first by name, then by memory in whole GB."""
    gap = abs(entry.memory_total - (device.memory_total or entry.memory_total)) // 10**9
    numbers = [set(re.findall(r"\d{3,}", name)) for name in (entry.plain_name, device.name)]
    if entry.plain_name == device.name:
        return _SAME_NAME, gap
    if numbers[0] & numbers[1]:
        return _SAME_NUMBER, gap
    is_small = 0 < (device.memory_total or 0) < 3 * 10**9  # the share of RAM that a BIOS sets aside
    looks_integrated = is_small or _is_integrated(device.kind, device.name)
    if entry.is_native or looks_integrated == entry.is_integrated:
        return _SAME_CLASS, gap
    return _UNRELATED, gap
