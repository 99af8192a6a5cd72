"""The device module, also known as `torch.npu`."""

from typing import Any

from torch_npu.npu import memory, random, streams, utils
from torch_npu.npu._config import config
from torch_npu.npu._state import _is_in_bad_fork, _lazy_call, _lazy_init, init, is_initialized  # noqa: F401
from torch_npu.npu.memory import *  # noqa: F403
from torch_npu.npu.random import *  # noqa: F403
from torch_npu.npu.streams import *  # noqa: F403
from torch_npu.npu.streams import _sleep  # noqa: F401
from torch_npu.npu.utils import *  # noqa: F403

__all__ = ["config", "init", "is_initialized"]
__all__ += memory.__all__ + random.__all__ + streams.__all__ + utils.__all__


def __getattr__(name: str) -> Any:
    # Its length is the device count, which is open until the device is first used.
    if name == "default_generators":
        return random._generators[: utils.device_count()]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
