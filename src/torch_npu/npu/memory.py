"""Device memory statistics. Results count as allocated; a kernel's temporaries are only reserved."""

from typing import Any

import torch

from torch_npu.npu._state import _lazy_init, is_initialized
from torch_npu.npu.utils import _Device, _existing_index

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
]


def _started(device: _Device) -> int:
    _lazy_init()
    return _existing_index(device)


def memory_stats(device: _Device = None) -> dict[str, Any]:
    """The allocator's counters, under the keys of `torch.accelerator.memory_stats`."""
    return torch.accelerator.memory_stats(_started(device))


def memory_allocated(device: _Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.current"])


def max_memory_allocated(device: _Device = None) -> int:
    return int(memory_stats(device)["allocated_bytes.all.peak"])


def memory_reserved(device: _Device = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.current"])


def max_memory_reserved(device: _Device = None) -> int:
    return int(memory_stats(device)["reserved_bytes.all.peak"])


def reset_peak_memory_stats(device: _Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_started(device))


def reset_accumulated_memory_stats(device: _Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(_started(device))


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """Free and total bytes of the chip profile. The host may have less."""
    return torch.accelerator.get_memory_info(_started(device))


def empty_cache() -> None:
    """Gives unused pages of all devices back to the host."""
    if is_initialized():
        torch.accelerator.empty_cache()
