"""Choosing a device, and asking what it is."""

import dataclasses
import importlib
import math
import os
import re
import uuid
import warnings
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu._state import _lazy_init

__all__ = [
    "can_device_access_peer",
    "clear_npu_overflow_flag",
    "current_blas_handle",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_npu_overflow_flag",
    "get_soc_version",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "set_device",
    "synchronize",
]

_Device = torch.device | str | int | None

_CANN_VERSION = "9.0.0"
_CANN_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """The index that `device` names. With `optional`, one without an index means the current device."""
    if isinstance(device, _DeviceContext):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device is None and optional:
        return _C._current_device()
    if not isinstance(device, int):
        raise ValueError(f"Expected a npu device with an index, or an integer, but got: {device!r}")
    return device


def _existing_index(device: _Device, role: str = "device") -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        raise AssertionError(f"Invalid {role} id: expected an index below {device_count()}, but got {index}")
    return index


def device_count() -> int:
    """TORCH_NPU_DEVICE_COUNT, else the ids in ASCEND_RT_VISIBLE_DEVICES, else LOCAL_WORLD_SIZE, else 1."""
    return _C._npu_getDeviceCount()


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
    """Waits for the device's work."""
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


# For functions that have a parameter named `device`.
_DeviceContext = device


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
    # CUDA's properties, which the chip does not have.
    major: None = None
    minor: None = None
    gcnArchName: None = None
    is_integrated: None = None
    is_multi_gpu_board: None = None
    max_threads_per_multi_processor: None = None
    regs_per_multiprocessor: None = None
    warp_size: None = None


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


def get_device_capability(device: object = None) -> tuple[int, int] | None:
    """The chip has no compute capability. TORCH_NPU_DEVICE_CAPABILITY, such as 8.0, sets one for CUDA scripts."""
    setting = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    if match := re.fullmatch(r"\s*(\d+)\.(\d+)\s*", setting):
        return int(match[1]), int(match[2])
    warnings.warn(
        "get_device_capability returns None: expected TORCH_NPU_DEVICE_CAPABILITY to be major.minor, such as 8.0, "
        f"but got {setting!r}",
        stacklevel=2,
    )
    return None


def can_device_access_peer(device_id: _Device, peer_device_id: _Device) -> bool:
    """Any two devices can, since both live in the engine's memory. A device is not its own peer."""
    return _existing_index(device_id) != _existing_index(peer_device_id, "peer device")


def current_blas_handle() -> None:
    """The chip has no BLAS handle."""


def ipc_collect() -> None:
    """Frees memory that other processes have released. None is ever shared with them."""


def is_support_inf_nan() -> bool:
    """Overflow gives infinity, as on a 910B, whatever the chip profile. Older chips saturate and set a flag."""
    return True


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether a number, or the fp32 sum of a tensor, is infinite or NaN."""
    if not isinstance(grad, torch.Tensor | float):
        raise RuntimeError(f"npu_check_overflow: expected a tensor or a float, but got {type(grad).__name__}")
    return not math.isfinite(grad if isinstance(grad, float) else grad.detach().float().sum().item())


def get_npu_overflow_flag() -> bool:
    raise RuntimeError("get_npu_overflow_flag: there is no flag where overflow gives infinity; use npu_check_overflow")


def clear_npu_overflow_flag() -> None:
    """Does nothing: there is no flag where overflow gives infinity."""


def get_soc_version() -> int:
    return _C._npu_get_soc_version()


def get_cann_version(module: str = "CANN") -> str:
    """The CANN release whose behaviour is followed. Empty for the driver and for unknown modules."""
    return _CANN_VERSION if module in _CANN_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    def key(text: str) -> list[tuple[bool, int]]:
        # A release candidate, such as 8.1.RC1, comes before 8.1.0.
        return [(not letters, int(number)) for letters, number in re.findall(r"([A-Za-z]*)(\d+)", text)]

    ours = get_cann_version(module)
    return bool(ours) and key(ours) >= key(version)


def __getattr__(name: str) -> Any:
    # Upstream defines the stream functions in this module. Here they depend on it.
    if name in ("StreamContext", "current_stream", "default_stream", "set_stream", "stream"):
        return getattr(importlib.import_module("torch_npu.npu.streams"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
