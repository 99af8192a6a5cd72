"""The rule behind ``TestCase.assertRtolEqual``. Each check returns what is wrong, or None."""

from collections.abc import Sequence
from dataclasses import dataclass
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

_DTYPES = ("bool", "uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
# Added to the denominator of the relative error, so that two zeros agree. 6e-8 is the smallest positive float16.
_EPSILON = 1e-9
_EPSILON_HALF = 6e-8


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _unsupported_dtype(dtype: object) -> str | None:
    if str(dtype).removeprefix("torch.") in _DTYPES:
        return None
    return f"required dtype in [{', '.join(_DTYPES)}], got {dtype}"


def _as_tensor_like(values: Any, other: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(values, dtype=other.dtype if _is_sequence(values) else None, device="cpu")


def _too_many_outliers(
    x: NDArray[Any], y: NDArray[Any], tolerance: float, epsilon: float, allowed: float
) -> str | None:
    gap = distance(x, y)
    # Floats stay in their own precision, because its rounding decides the borderline cases on Ascend too.
    precision = x.dtype if x.dtype.kind == "f" else np.float64
    with np.errstate(all="ignore"):
        magnitude = np.maximum(np.abs(x.astype(precision)), np.abs(y.astype(precision)))
        absolute = ~(gap <= tolerance)
        relative = ~(gap / (magnitude + epsilon) <= tolerance) & ~np.isnan(x)
    if min(np.count_nonzero(absolute), np.count_nonzero(relative)) <= allowed:
        return None
    return (
        f"result error: {describe(x, y, absolute, f'differ by more than {tolerance:g}')}; "
        f"{np.count_nonzero(relative)} exceed that as a relative error; {int(allowed)} may"
    )


@dataclass(frozen=True)
class RelativeRule:
    prec: float
    prec16: float
    auto_trans_dtype: bool

    def mismatch(self, x: Any, y: Any) -> str | None:
        if _is_sequence(x) and _is_sequence(y):
            # Ascend's tests pair an operator's outputs with fewer references, so lengths may differ.
            for index, pair in enumerate(zip(x, y, strict=False)):
                if problem := self.mismatch(*pair):
                    return within(index, problem)
            return None
        if isinstance(x, torch.Tensor):
            return self._tensors(x, y if isinstance(y, torch.Tensor) else _as_tensor_like(y, x))
        if isinstance(y, torch.Tensor):
            return self._tensors(_as_tensor_like(x, y), y)
        return self._arrays(np.asarray(x), np.asarray(y))

    def _tensors(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        x, y = to_host(x), to_host(y)
        if self.auto_trans_dtype:
            x = x.to(y.dtype)
        if problem := shape_mismatch(x, y) or dtype_mismatch(x, y):
            return problem
        if x.dtype == torch.bfloat16:
            return self._bfloat16(x, y)
        return _unsupported_dtype(x.dtype) or self._arrays(to_array(x), to_array(y))

    def _bfloat16(self, x: torch.Tensor, y: torch.Tensor) -> str | None:
        misses = ~torch.isclose(x, y, rtol=self.prec16, atol=self.prec16)
        if not misses.any():
            return None
        rule = f"are not close with rtol = atol = {self.prec16:g}"
        return f"result error! {describe(to_array(x), to_array(y), misses.numpy(), rule)}"

    def _arrays(self, x: NDArray[Any], y: NDArray[Any]) -> str | None:
        if problem := shape_mismatch(x, y) or dtype_mismatch(x, y) or _unsupported_dtype(x.dtype):
            return problem
        if x.dtype == np.bool_:
            return None if np.array_equal(x, y) else f"result error: {describe(x, y, x != y, 'differ')}"
        tolerance, epsilon = (self.prec16, _EPSILON_HALF) if x.dtype == np.float16 else (self.prec, _EPSILON)

        def check(x: NDArray[Any], y: NDArray[Any], allowed: float = x.size * tolerance) -> str | None:
            return misplaced_nans(x, y) or _too_many_outliers(x, y, tolerance, epsilon, allowed)

        # Only these elements can count, and they are usually few. The whole arrays are needed just to word a failure.
        suspects = (x != y) | np.isinf(x)
        return check(x[suspects], y[suspects]) and check(x, y)
