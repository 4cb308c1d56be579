"""Lists the GPUs and CPU shares that can take a model, and groups those that one model uses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tokenroom_boxagent.builds.build import Build
from tokenroom_boxagent.hardware.gpus import combine
from tokenroom_boxagent.hardware.monitor import Hardware
from tokenroom_protocol.commands import Device
from tokenroom_protocol.errors import BadRequestError
from tokenroom_protocol.text import shorten

_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}


class NoSuchCardError(BadRequestError):
    """An order names a card that the box lacks, or names none although it must."""


def key_of(device: Device) -> str:
    """Return the name that a pin stores: the UUID if there is one, as numbers can change."""
    return device.uuid or device.id


@dataclass(frozen=True)
class DeviceGroup:
    """The devices that one engine uses: a CPU card, a GPU, or several GPUs of one make."""

    devices: tuple[Device, ...]
    labels: tuple[str, ...] = ()
    """The devices as the engine names them under `visible`. Empty if it runs on the CPU."""
    visible: dict[str, str] = field(default_factory=_NO_GPU.copy)
    """The variables that hide the other cards."""

    @property
    def gpu(self) -> str:
        return ",".join(device.id for device in self.devices)

    @property
    def name(self) -> str:
        return shorten(" + ".join(device.name for device in self.devices))

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(map(key_of, self.devices))

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].kind == "cpu"


class CardLayout:
    """The box's cards at one moment. They come from the vendors' tools until there is a build."""

    def __init__(
        self,
        hardware: Hardware,
        build: Build | None,
        cpu_cards: int | None = None,
        *,
        least_cpu_cards: int = 0,
        flags: int = 0,
    ) -> None:
        """Lay out the cards. `cpu_cards` is the user's setting; `flags` counts --model flags."""
        self._hardware = hardware
        self._gpus = combine(build.devices, hardware.gpus, hardware.hidden_gpus) if build else []
        dedicated = [gpu.device for gpu in self._gpus if gpu.is_dedicated]
        has_tool = any(gpu.has_tool for gpu in self._gpus)
        if build is None:
            dedicated, has_tool = hardware.gpus, bool(hardware.gpus)
        if cpu_cards is None:
            cpu_cards = max(least_cpu_cards, 0 if has_tool else max(flags, 1) - len(dedicated))
        self.cpu_cards = cpu_cards
        shares = [hardware.cpu.model_copy(update={"id": f"cpu{n or ''}"}) for n in range(cpu_cards)]
        integrated = [gpu.device for gpu in self._gpus if not gpu.is_dedicated]
        self.preferred = [*dedicated, *shares]
        """The cards that a load takes without naming one. An integrated GPU may be slower."""
        self.cards = [*self.preferred, *integrated]
        keys = set(map(key_of, self.cards))
        self.unusable = [gpu for gpu in hardware.gpus if key_of(gpu) not in keys]
        """The GPUs that the engine does not list. A pin may still name one."""

    @property
    def lacks_readings(self) -> bool:
        """Whether only the engine can say how full some card is."""
        return any(gpu.has_listed_memory for gpu in self._gpus)

    def keys_of(self, names: Iterable[str]) -> set[str]:
        """Return the keys of the cards with these numbers or UUIDs. Unknown names are kept."""
        return {key_of(device) if (device := self._find(name)) else name for name in names}

    def named(self, gpu: str) -> DeviceGroup:
        """Return the group that the operator writes as `0` or `0,1`, for example."""
        return self.group_of([name.strip() for name in gpu.split(",")])

    def group_of(self, names: Sequence[str]) -> DeviceGroup:
        """Return the group of the cards with these numbers or UUIDs."""
        found = [self._find(name) for name in names]
        if None in found:
            missing = shorten(names[found.index(None)])
            raise NoSuchCardError(f"There is no card {missing!r}. There are: {self.names}.")
        devices = tuple(device for device in [*self.cards, *self.unusable] if device in found)
        makes = {device.kind for device in devices}
        if len(devices) > 1 and (len(makes) > 1 or "cpu" in makes):
            raise BadRequestError("A group takes only GPUs, all of one make.")
        gpus = [gpu for gpu in self._gpus if gpu.device in devices]
        if len(gpus) < len(devices):
            return DeviceGroup(devices)
        if all(gpu.has_tool and gpu.listed.backend in ("CUDA", "ROCm", "HIP") for gpu in gpus):
            return _isolated_group(devices, gpus[0].listed.backend)
        labels = tuple(gpu.listed.label for gpu in gpus)
        return DeviceGroup(devices, labels, self._hardware.visibility)

    @property
    def names(self) -> str:
        return ", ".join(device.id for device in self.cards) or "none"

    def _find(self, name: str) -> Device | None:
        named = (d for d in [*self.cards, *self.unusable] if name in (d.id, d.uuid))
        # A pin from before a vendor's tool was installed knows its card only by name.
        by_name = (gpu.device for gpu in self._gpus if gpu.name_key == name)
        return next(named, None) or next(by_name, None)


def _isolated_group(devices: tuple[Device, ...], backend: str) -> DeviceGroup:
    """Make a group that hides all other GPUs, by UUID: CUDA may count unlike nvidia-smi."""
    keys, numbers = [key_of(device) for device in devices], range(len(devices))
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(keys)}
    if devices[0].kind == "amd":
        # HIP obeys the last two as well, counting within what ROCr shows it.
        within = ",".join(map(str, numbers))
        visible = {
            "ROCR_VISIBLE_DEVICES": ",".join(key.removeprefix("amd") for key in keys),
            "CUDA_VISIBLE_DEVICES": within,
            "HIP_VISIBLE_DEVICES": within,
        }
    return DeviceGroup(devices, tuple(f"{backend}{n}" for n in numbers), _NO_GPU | visible)
