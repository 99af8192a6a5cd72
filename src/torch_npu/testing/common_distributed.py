"""Support for tests that need several devices."""

from torch_npu.testing._skips import skipIfUnsupportMultiNPU

__all__ = ["skipIfUnsupportMultiNPU"]
