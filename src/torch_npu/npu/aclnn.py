"""The counterpart of `torch.backends.cudnn`. Its `allow_hf32` is `torch.npu.conv.allow_hf32`."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from torch_npu.npu.npu_config import conv as _conv

__all__ = ["allow_hf32", "flags", "set_flags", "version"]

allow_hf32: bool


def version() -> None:
    """aclnn reports no version, on the chip either."""


def set_flags(_allow_hf32: bool | None = None) -> tuple[bool]:
    """Returns the previous flags."""
    previous = _conv.allow_hf32
    if _allow_hf32 is not None:
        _conv.allow_hf32 = bool(_allow_hf32)
    return (previous,)


@contextlib.contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    previous = set_flags(allow_hf32)
    try:
        yield
    finally:
        set_flags(*previous)


class _Module(ModuleType):
    allow_hf32 = property(lambda _: _conv.allow_hf32, lambda _, allow: setattr(_conv, "allow_hf32", bool(allow)))


sys.modules[__name__].__class__ = _Module
