"""Device memory. Results count as allocated; a kernel's temporaries are only reserved."""

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu.npu._hardware import _needs_chip
from torch_npu.npu._memory_summary import summarize
from torch_npu.npu._state import _lazy_init, is_initialized
from torch_npu.npu.utils import _Device, _existing_index

__all__ = [
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "get_allocator_backend",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
]


def _started(device: _Device) -> int:
    _lazy_init()
    return _existing_index(device)


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def memory_stats_as_nested_dict(device: _Device = None) -> dict[str, Any]:
    """The allocator's counters. Asking does not start the device: until then there are none."""
    return torch._C._accelerator_getDeviceStats(_existing_index(device)) if is_initialized() else {}


def memory_stats(device: _Device = None) -> dict[str, Any]:
    """The allocator's counters under dotted keys, such as `allocated_bytes.all.peak`."""
    return collections.OrderedDict(sorted(_leaves(memory_stats_as_nested_dict(device))))


def _bytes(device: _Device, counter: str, field: str) -> int:
    stats = memory_stats_as_nested_dict(device)
    return int(stats[counter]["all"][field]) if stats else 0


def memory_allocated(device: _Device = None) -> int:
    return _bytes(device, "allocated_bytes", "current")


def max_memory_allocated(device: _Device = None) -> int:
    return _bytes(device, "allocated_bytes", "peak")


def memory_reserved(device: _Device = None) -> int:
    return _bytes(device, "reserved_bytes", "current")


def max_memory_reserved(device: _Device = None) -> int:
    return _bytes(device, "reserved_bytes", "peak")


def memory_summary(device: _Device = None, abbreviated: bool = False) -> str:
    """The counters as a table; `abbreviated` leaves out the two pools."""
    index = _started(device)
    return summarize(memory_stats(index), index, abbreviated)


def reset_peak_memory_stats(device: _Device = None) -> None:
    if is_initialized():
        torch.accelerator.reset_peak_memory_stats(_existing_index(device))


def reset_accumulated_memory_stats(device: _Device = None) -> None:
    if is_initialized():
        torch.accelerator.reset_accumulated_memory_stats(_existing_index(device))


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"torch.npu.{old} is deprecated, and calls torch.npu.{new}", DeprecationWarning, stacklevel=3)


def memory_cached(device: _Device = None) -> int:
    _deprecated("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: _Device = None) -> int:
    _deprecated("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)


def reset_max_memory_allocated(device: _Device = None) -> None:
    _deprecated("reset_max_memory_allocated", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def reset_max_memory_cached(device: _Device = None) -> None:
    _deprecated("reset_max_memory_cached", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    """Free and total bytes of the chip profile. The host may have less."""
    return torch.accelerator.get_memory_info(_started(device))


def empty_cache() -> None:
    """Gives unused pages of all devices back to the host."""
    if is_initialized():
        torch.accelerator.empty_cache()


_raw_blocks: dict[int, torch.Tensor] = {}


def caching_allocator_alloc(size: int, device: _Device = None, stream: torch.Stream | int | None = None) -> int:
    """The address of `size` bytes of device memory, which stay allocated until `caching_allocator_delete`."""
    if not isinstance(stream, torch.Stream | int | None):
        raise TypeError(f"Invalid type for stream argument: expected a Stream or an int, but got {type(stream)}")
    block = torch.empty(size, dtype=torch.uint8, device=f"npu:{_started(device)}")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_blocks.pop(mem_ptr, None) is None and mem_ptr != 0:
        raise RuntimeError(f"invalid device pointer: expected one from caching_allocator_alloc, but got {mem_ptr!r}")


def get_allocator_backend() -> str:
    return "native"


change_current_allocator = _needs_chip("change_current_allocator", "installs an allocator that calls CANN")


class NPUPluggableAllocator:
    """On a chip, an allocator from a library that calls CANN. Here making one raises NotImplementedError."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        raise NotImplementedError(
            "NPUPluggableAllocator loads an allocator that calls CANN, which needs an Ascend chip"
        )
