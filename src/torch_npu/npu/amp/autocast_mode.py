"""Regions and custom functions that run in mixed precision."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

__all__ = ["autocast", "custom_bwd", "custom_fwd"]


class autocast(torch.amp.autocast):
    """`torch.autocast("npu", ...)`, in float16 unless told otherwise."""

    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


def _warn_deprecated(name: str) -> None:
    message = f"torch.npu.amp.{name} is deprecated: use torch.amp.{name}(..., device_type='npu')"
    warnings.warn(message, FutureWarning, stacklevel=3)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    """`torch.amp.custom_fwd` for npu."""
    _warn_deprecated("custom_fwd")
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """`torch.amp.custom_bwd` for npu."""
    _warn_deprecated("custom_bwd")
    return torch.amp.custom_bwd(bwd, device_type="npu")
