"""The other place where projects look for CANN's version. `python -m torch_npu` describes the environment."""

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
