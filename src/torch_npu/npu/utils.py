"""Choosing a device, and asking what it is."""

import dataclasses
import re
import uuid
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu._state import _lazy_init

__all__ = [
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "is_available",
    "is_bf16_supported",
    "set_device",
    "synchronize",
]

_Device = torch.device | str | int | None

_CANN_VERSION = "9.0.0"
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def _get_device_index(device: Any, optional: bool = False) -> int:
    """The index that `device` names. With `optional`, one without an index means the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device is None and optional:
        return _C._current_device()
    if not isinstance(device, int):
        raise ValueError(f"Expected a npu device with an index, or an integer, but got: {device!r}")
    return device


def _existing_index(device: _Device) -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        raise AssertionError(f"Invalid device id: expected an index below {device_count()}, but got {index}")
    return index


def device_count() -> int:
    """TORCH_NPU_DEVICE_COUNT, else the ids in ASCEND_RT_VISIBLE_DEVICES, else LOCAL_WORLD_SIZE, else 1."""
    return _C._device_count()


def is_available() -> bool:
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the chip has bfloat16, as all from the 910B on do."""
    return get_soc_version() >= 220


def current_device() -> int:
    _lazy_init()
    return _C._current_device()


def set_device(device: _Device) -> None:
    """Makes `device` this thread's current one. A negative index does nothing."""
    index = _get_device_index(device, optional=True)
    if index >= 0:
        _lazy_init()
        _C._set_device(index)


def synchronize(device: _Device = None) -> None:
    """Waits for the device's work, which is always already done."""
    _lazy_init()
    torch.accelerator.synchronize(_existing_index(device))


class device:
    """A context in which the given device is the current one. A negative index does nothing."""

    def __init__(self, device: _Device) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _C._current_device() if self.idx >= 0 else -1
        set_device(self.idx)

    def __exit__(self, *error: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """A context in which the device of a tensor or storage is the current one, if it is an npu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


@dataclasses.dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    uuid: uuid.UUID
    major: None = None
    minor: None = None


def get_device_properties(device_name: _Device = None) -> _DeviceProperties:
    """The figures of the chip profile, not those of the host."""
    index = _existing_index(device_name)
    chip = _C._chip()
    return _DeviceProperties(
        name=chip.name,
        total_memory=chip.memory_bytes,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        multi_processor_count=chip.vector_cores,
        L2_cache_size=chip.l2_bytes,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"{chip.name}:{index}"),
    )


def get_device_name(device_name: _Device = None) -> str:
    return get_device_properties(device_name).name


def get_soc_version() -> int:
    return _C._chip().soc_version


def get_cann_version(module: str = "CANN") -> str:
    """The CANN release whose behaviour is followed. Empty for the driver and for unknown modules."""
    return _CANN_VERSION if module in _CANN_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    def key(text: str) -> list[tuple[bool, int]]:
        # A release candidate, such as 8.1.RC1, comes before 8.1.0.
        return [(not letters, int(number)) for letters, number in re.findall(r"([A-Za-z]*)(\d+)", text)]

    ours = get_cann_version(module)
    return bool(ours) and key(ours) >= key(version)
