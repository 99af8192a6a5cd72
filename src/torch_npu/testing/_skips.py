"""Decorators that skip a test, or every test of a class. Conditions are checked when the test runs."""

import functools
import importlib
import unittest
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import torch

import torch_npu.npu.utils
import torch_npu.utils

_Test = TypeVar("_Test", bound=Callable[..., Any])


class _Skip(ABC):
    @abstractmethod
    def _reason(self) -> str | None:
        """Return why the test cannot run here, or None if it can."""

    def __call__(self, fn: _Test) -> _Test:
        if isinstance(fn, type) and issubclass(fn, unittest.TestCase):
            fn.setUp = self(fn.setUp)  # type: ignore[method-assign]
            return fn

        @functools.wraps(fn)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if (reason := self._reason()) is not None:
                raise unittest.SkipTest(reason)
            return fn(*args, **kwargs)

        return cast(_Test, guarded)


def _chip_family(device_name: str) -> str:
    """Drop the variant: Ascend910B3 is an Ascend910B, Ascend910_9391 an Ascend910_93, Ascend950PR an Ascend950."""
    if device_name.startswith("Ascend950"):
        return "Ascend950"
    return device_name[: 12 if device_name.startswith("Ascend910_") else 10]


class SupportedDevices(_Skip):
    """Run only on the listed chip families, such as ``["Ascend910B", "Ascend910_93"]``."""

    def __init__(self, supported_devices: Collection[str]) -> None:
        self.supported_devices = supported_devices

    def _reason(self) -> str | None:
        family = _chip_family(torch_npu.npu.get_device_name(0))
        return None if family in self.supported_devices else f"Only run on {self.supported_devices!r}, not {family}"


class SkipIfNotGteCANNVersion(_Skip):
    """Run only if the CANN component ``module`` is at ``base_version`` or later."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def _reason(self) -> str | None:
        if torch_npu.npu.utils._is_gte_cann_version(self.base_version, module=self.module):
            return None
        found = torch_npu.utils.get_cann_version(module=self.module)
        return f"Only run on {self.module} {self.base_version} or later, not {found}"


class skipIfUnsupportMultiNPU(_Skip):
    """Run only with at least ``npu_number_needed`` devices."""

    def __init__(self, npu_number_needed: int) -> None:
        self.npu_number_needed = npu_number_needed

    def _reason(self) -> str | None:
        count = torch_npu.npu.device_count()
        return None if count >= self.npu_number_needed else f"Only run on {self.npu_number_needed} devices, not {count}"


class SkipIfNoLapack(_Skip):
    """Run only if PyTorch was built with LAPACK."""

    def _reason(self) -> str | None:
        return None if torch._C.has_lapack else "PyTorch was built without LAPACK"


class SkipIfNotRegistered(_Skip):
    """Run only if Caffe2, which no longer ships with PyTorch, is installed and has the operator ``op_name``."""

    def __init__(self, op_name: str, message: str = "") -> None:
        self.op_name = op_name
        self.message = message

    def _reason(self) -> str | None:
        try:
            registered = importlib.import_module("caffe2.python.core")._REGISTERED_OPERATORS
        except ImportError:
            return "caffe2.python.core is not installed"
        return None if self.op_name in registered else self.message or f"{self.op_name} is not registered"
