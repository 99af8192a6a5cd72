"""The rules behind ``TestCase.assertEqual`` and ``assertNotEqual``. Each check returns what is wrong, or None."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_npu.testing._differences import (
    describe,
    distance,
    dtype_mismatch,
    misplaced_nans,
    shape_mismatch,
    to_array,
    to_host,
    within,
)
from torch_npu.testing.common_utils import is_iterable

_SCALARS = (Number, np.bool_)


def _unequal(x: Any, y: Any) -> str | None:
    return None if x == y else f"{x!r} != {y!r}"


def _unwrap_scalar(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        return value.item()
    # numpy's integers wrap around when subtracted, and its booleans refuse.
    return value.item() if isinstance(value, (np.integer, np.bool_)) else value


def _arrays_in_dtype_of_first(x: torch.Tensor, y: torch.Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    widen = x.device.type == "cpu" and x.dtype in (torch.float16, torch.bfloat16)
    dtype = torch.float32 if widen else x.dtype
    return to_array(to_host(x).to(dtype)), to_array(to_host(y).to(dtype))


def _quantization(tensor: torch.Tensor) -> dict[str, object]:
    parts: dict[str, object] = {"dtype": tensor.dtype, "qscheme": tensor.qscheme(), "int_repr": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


@dataclass(frozen=True)
class AbsoluteRule:
    prec: float
    allow_inf: bool = False
    exact_dtype: bool = False

    def mismatch(self, x: Any, y: Any) -> str | None:
        if isinstance(x, _SCALARS) or isinstance(y, _SCALARS):
            return self._scalars(_unwrap_scalar(x), _unwrap_scalar(y))
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            return self._tensors(x, y)
        if isinstance(x, dict) and isinstance(y, dict):
            return self._dicts(x, y)
        if any(isinstance(x, whole) and isinstance(y, whole) for whole in ((str, bytes), (set, frozenset))):
            return _unequal(x, y)
        if is_iterable(x) and is_iterable(y):
            left, right = list(x), list(y)
            if len(left) != len(right):
                return f"lengths differ: {len(left)} vs {len(right)}"
            return self._items(range(len(left)), left, right)
        return _unequal(x, y)

    def _items(self, keys: Iterable[Any], x: Any, y: Any) -> str | None:
        for key in keys:
            if problem := self.mismatch(x[key], y[key]):
                return within(key, problem)
        return None

    def _dicts(self, x: dict[Any, Any], y: dict[Any, Any]) -> str | None:
        ordered = isinstance(x, OrderedDict) and isinstance(y, OrderedDict)
        if x.keys() != y.keys() or (ordered and list(x) != list(y)):
            return f"keys differ: {list(x)} vs {list(y)}"
        return self._items(x, x, y)

    def _scalars(self, x: Any, y: Any) -> str | None:
        if not all(isinstance(value, Number) for value in (x, y)):
            return f"{x!r} != {y!r}"
        if math.inf in (abs(x), abs(y)):
            return _unequal(x, y) if self.allow_inf else f"Expected finite numeric values, got {x} and {y}"
        return None if abs(x - y) <= self.prec else f"{x} and {y} differ by {abs(x - y)}, more than {self.prec}"

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if x.is_sparse != y.is_sparse:
            return "only one of the tensors is sparse"
        if x.is_quantized != y.is_quantized:
            return "only one of the tensors is quantized"
        if problem := shape_mismatch(x, y) or (dtype_mismatch(x, y) if self.exact_dtype else None):
            return problem
        if x.is_quantized:
            return self._dicts(_quantization(x), _quantization(y))
        if x.layout != torch.strided and y.layout != torch.strided:
            return self._sparse(to_host(x).to_sparse().coalesce(), to_host(y).to_sparse().coalesce())
        return self._arrays(*_arrays_in_dtype_of_first(x, y)) if x.numel() else None

    def _sparse(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        if problem := replace(self, prec=0)._tensors(x.indices(), y.indices()):
            return f"sparse indices: {problem}"
        return self._tensors(x.values(), y.values())

    def _arrays(self, x: NDArray[Any], y: NDArray[Any]) -> str | None:
        if problem := misplaced_nans(x, y):
            return problem
        misses = ~(distance(x, y) <= self.prec)
        if self.allow_inf:
            misses &= x != y
        return f"result error: {describe(x, y, misses, f'differ by more than {self.prec}')}" if misses.any() else None


def differ(x: Any, y: Any, prec: float) -> bool:
    """Tensors differ if some element is at least ``prec`` away. Anything else differs if it is not equal."""
    if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
        if x.shape != y.shape:
            return True
        a, b = to_array(x), to_array(to_host(y).to(x.dtype))
        gap = distance(a, b)
        return bool(misplaced_nans(a, b) or ((gap >= prec) & (gap > 0)).any())
    if isinstance(x, (torch.Tensor, np.ndarray)) or isinstance(y, (torch.Tensor, np.ndarray)):
        x, y = (to_array(value) if isinstance(value, torch.Tensor) else value for value in (x, y))
        if isinstance(x, _SCALARS) or isinstance(y, _SCALARS):
            return bool(np.any(x != y))
        return not np.array_equal(x, y)
    return bool(x != y)
