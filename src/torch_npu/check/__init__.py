"""Says what an Ascend chip would refuse, race on, be slow at or do differently. docs/checking.md is the manual."""

import contextlib
from collections.abc import Iterator

from torch_npu import _C
from torch_npu.check import _rules
from torch_npu.check._findings import CheckWarning, Finding, findings

__all__ = ["CheckWarning", "Finding", "allow", "clear", "current_mode", "findings", "mode"]


def current_mode() -> str:
    return _C._check_mode()


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """Overrides TORCH_NPU_CHECK with "warn", "error" or "off". It holds for all threads, so for backward too."""
    if not isinstance(name, str):
        raise TypeError(f"check.mode: expected 'warn', 'error' or 'off', but got {name!r}")
    outer = current_mode()
    _C._set_check_mode(name)
    try:
        yield
    finally:
        _C._set_check_mode(outer)


@contextlib.contextmanager
def allow(name: str, *more: str) -> Iterator[None]:
    """Drops, in all threads, the findings of these rule ids, kinds and operators, such as "aten::sort"."""
    names = [_rules.allowable(each) for each in (name, *more)]
    outer = _C._exchange_allowed(names)
    _C._exchange_allowed(outer + names)
    try:
        yield
    finally:
        _C._exchange_allowed(outer)


def clear() -> None:
    """Starts afresh: forgets the findings, lets each line warn again, and takes all work so far as finished."""
    _C._clear_findings()
