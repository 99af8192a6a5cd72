"""What each engine needs of Python. A module here has `connect`, which makes the backend that `hccl` runs on."""

import importlib
from types import ModuleType

from torch_npu import _C


def active() -> ModuleType:
    """Starts the device."""
    _C._initialize()
    return importlib.import_module(f"{__name__}.{_C._engine()}")
