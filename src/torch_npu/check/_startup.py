"""Gives the C++ checker its rules, and what it needs of the interpreter."""

import functools
import os
import re
import site
import sysconfig
import warnings

import torch

from torch_npu import _C
from torch_npu.check import _collection, _rules
from torch_npu.check._findings import CheckWarning

_USER, _LIBRARY, _TORCH = range(3)


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


@functools.cache
def _author_of(filename: str) -> int:
    """A finding goes to the innermost frame with the lowest number."""
    if filename.startswith("<"):
        return _LIBRARY if re.match("<(frozen|eval_with_key)", filename) else _USER
    path = os.path.realpath(filename)
    if path.startswith(_folders(os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))):
        return _TORCH
    installed = _folders(sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), *site.getsitepackages())
    return _LIBRARY if path.startswith(installed) or re.search(r"/(site|dist)-packages/", path) else _USER


def _warn(text: str, file: str, line: int) -> None:
    if _collection.is_collecting():
        _collection.save()  # now, in case the process never gets to exit in order
    else:
        warnings.warn_explicit(text, CheckWarning, file, line)


def register() -> None:
    _rules.load()
    _C._register_checker(_author_of, _warn)
    _collection.save_at_exit()
