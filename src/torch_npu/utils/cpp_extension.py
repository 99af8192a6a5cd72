"""Projects import `NpuExtension` in their setup scripts."""

from torch_npu.npu._hardware import _needs_chip

__all__ = ["NpuExtension"]

NpuExtension = _needs_chip("NpuExtension", "builds C++ operators against CANN")
