"""Element-wise distances, and the wording of failures, shared by the comparison rules."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values on the CPU, so that a verdict never depends on the kernels under test."""
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return the values as an array, in float32 where numpy lacks the dtype."""
    tensor = to_host(tensor)
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy()


def distance(x: NDArray[Any], y: NDArray[Any]) -> NDArray[Any]:
    """Return ``|x - y|`` for arrays of one dtype: zero where both are NaN, NaN where both are the same infinity."""
    with np.errstate(all="ignore"):
        if x.dtype.kind in "biu":
            # The gap between two integers can overflow their own type, but always fits uint64.
            return np.asarray(np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64))
        return np.where(np.isnan(x) & np.isnan(y), 0, np.abs(x - y))


def describe(x: NDArray[Any], y: NDArray[Any], misses: NDArray[Any], rule: str) -> str:
    """Say how many elements break ``rule`` and which of them is furthest off."""
    gaps = distance(x, y).astype(np.float64)
    # argmax ranks NaN highest, which puts misplaced NaNs and infinities first.
    worst = tuple(int(i) for i in np.unravel_index(np.argmax(np.where(misses, gaps, -1)), x.shape))
    text = f"{np.count_nonzero(misses)} of {x.size} elements {rule}; worst at index {worst}: {x[worst]} vs {y[worst]}"
    if np.isinf(x[worst]) and x[worst] == y[worst]:
        text += " (matching infinities count as different)"
    return text


def misplaced_nans(x: NDArray[Any], y: NDArray[Any]) -> str | None:
    misses = np.isnan(x) != np.isnan(y)
    return f"result error: {describe(x, y, misses, 'are NaN on one side only')}" if misses.any() else None


def shape_mismatch(x: Any, y: Any) -> str | None:
    return f"shape error: {tuple(x.shape)} vs {tuple(y.shape)}" if x.shape != y.shape else None


def dtype_mismatch(x: Any, y: Any) -> str | None:
    return f"dtype error: {x.dtype} vs {y.dtype}" if x.dtype != y.dtype else None


def within(key: object, problem: str) -> str:
    """Prefix ``problem`` with the container item in which it was found."""
    return f"item {key!r}: {problem}"
