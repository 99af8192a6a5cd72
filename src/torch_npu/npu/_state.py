"""Lazy initialisation. PyTorch calls `_lazy_init` before the device is first used."""

from collections.abc import Callable

from torch_npu import _C, _engines


def _is_in_bad_fork() -> bool:
    return _C._is_in_bad_fork()


def is_initialized() -> bool:
    """Whether this process has used the device."""
    return _C._is_initialized()


def _lazy_init() -> None:
    _engines.active()


def init() -> None:
    """Reads the settings and starts the device, which otherwise happens at its first use."""
    _lazy_init()


def _lazy_call(callable: Callable[[], object], **kwargs: object) -> None:
    """Nothing has to wait for initialisation here, so the call is made at once."""
    callable()
