"""Utilities that upstream exports from `torch_npu.utils`."""

import torch

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version", "register_asd_hook", "set_asd_loss_scale"]


def register_asd_hook(x: torch.Tensor | None, weight: torch.Tensor | None) -> None:
    """Part of an older check for silent hardware faults. It does nothing on CANN 9.0 either."""


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Does nothing, like `register_asd_hook`."""
