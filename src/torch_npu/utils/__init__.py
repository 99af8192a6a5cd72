"""Utilities that upstream exports from `torch_npu.utils`."""

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
