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

_USER, _LIBRARY, _TORCH_LIBRARY, _TORCH = range(4)
_TORCH_FOLDER = os.path.dirname(torch.__file__)
# Their lines say more of what an allocation is for than the line that called them.
_TORCH_LIBRARIES = ("optim/", "distributed/fsdp/", "nn/parallel/", "nn/modules/transformer.py")


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


@functools.cache
def _author_of(filename: str) -> int:
    """A finding goes to the innermost frame with the lowest number."""
    if filename.startswith("<"):
        return _LIBRARY if re.match("<(frozen|eval_with_key)", filename) else _USER
    path = os.path.realpath(filename)
    if path.startswith(tuple(os.path.join(os.path.realpath(_TORCH_FOLDER), part) for part in _TORCH_LIBRARIES)):
        return _TORCH_LIBRARY
    if path.startswith(_folders(_TORCH_FOLDER, os.path.dirname(os.path.dirname(__file__)))):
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
    if _collection.is_collecting():
        _collection.start()
