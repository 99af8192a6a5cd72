"""Device selection, input factories and skip decorators for tests that compare the npu with the CPU."""

import copy
import functools
import itertools
import os
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.types import Device

import torch_npu
from torch_npu.npu.streams import _sleep
from torch_npu.testing._performance import PERF_BASELINE_FILE, PERF_TEST_ENABLE, Baseline, PerfBaseline, dump_baseline
from torch_npu.testing._skips import SkipIfNoLapack, SkipIfNotGteCANNVersion, SkipIfNotRegistered, SupportedDevices

__all__ = [
    "PERF_BASELINE_FILE",
    "PERF_TEST_ENABLE",
    "Baseline",
    "PerfBaseline",
    "SkipIfNoLapack",
    "SkipIfNotGteCANNVersion",
    "SkipIfNotRegistered",
    "SupportedDevices",
    "check_operators_in_prof",
    "create_common_tensor",
    "create_dtype_tensor",
    "dump_baseline",
    "freeze_rng_state",
    "get_cycles_per_ms",
    "get_npu_device",
    "is_iterable",
    "iter_indices",
    "set_npu_device",
    "test_2args_broadcast",
]

_KEEP_FORMAT = -1
_NUMPY_FLOATS = {torch.float16: np.float16, torch.float32: np.float32}


def get_npu_device() -> str:
    """Return the device under test: ``npu:$SET_NPU_DEVICE``, by default ``npu:0``."""
    return "npu:" + os.environ.get("SET_NPU_DEVICE", "0")


def set_npu_device() -> str:
    """Make the device under test current, and return it."""
    device = get_npu_device()
    torch_npu.npu.set_device(device)
    return device


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Undo what the block draws from the default generators of the CPU and of the current npu."""
    device = torch_npu.npu.current_device()
    on_cpu, on_npu = torch.get_rng_state(), torch_npu.npu.get_rng_state(device)
    try:
        yield
    finally:
        torch.set_rng_state(on_cpu)
        torch_npu.npu.set_rng_state(on_npu, device)


def iter_indices(tensor: torch.Tensor) -> Iterable[int] | Iterable[tuple[int, ...]]:
    """Return every index in row-major order: none for a scalar, integers for a vector, otherwise tuples."""
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


def _cpu_and_npu(
    values: NDArray[Any], npu_format: int = _KEEP_FORMAT, device: Device = None
) -> tuple[torch.Tensor, torch.Tensor]:
    on_cpu = torch.from_numpy(values)
    on_npu = on_cpu.to(get_npu_device() if device is None else device, copy=True)
    return on_cpu, on_npu if npu_format == _KEEP_FORMAT else torch_npu.npu_format_cast(on_npu, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Device = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the same uniform values, drawn from numpy's global generator, on the CPU and on the npu.

    ``item`` is ``[numpy dtype, npu format, shape]``. Format -1 leaves the format as it is.
    """
    dtype, npu_format, shape = item[:3]
    return _cpu_and_npu(np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: int | Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: Any = -5,
    max_value: Any = 5,
    no_zero: bool = False,
    device: Device = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the same random values on the CPU and on the npu.

    As on Ascend, every ``dtype`` other than bool, float16 and float32 gives int32, with both bounds included, and
    only the two float types take ``npu_format``. ``no_zero`` turns zeros into ones.
    """
    values: NDArray[Any]
    if dtype in _NUMPY_FLOATS:
        values = np.random.uniform(min_value, max_value, shape).astype(_NUMPY_FLOATS[dtype])
    else:
        low, high, kind = (0, 1, "bool") if dtype == torch.bool else (min_value, max_value, "int32")
        values = np.random.randint(low, high + 1, shape).astype(kind)
        npu_format = _KEEP_FORMAT
    if no_zero:
        values[values == 0] = 1
    return _cpu_and_npu(values, npu_format, device)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[NDArray[Any]]]:
    """Apply a binary function to operands that broadcast. Return ``[CPU result, npu result]`` for each case."""
    results = []
    for other_shape in ((1, 1, 1), (4, 5)):
        operands = [_cpu_and_npu(np.random.rand(*shape).astype(np.float32)) for shape in ((2, 3, 4, 5), other_shape)]
        results.append([fn(*same_device).cpu().numpy() for same_device in zip(*operands, strict=True)])
    return results


# pytest would take it for a test in every module that imports it.
test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """Tell whether a profile has all the expected operators and no unexpected one, ignoring ``cached_`` in names."""
    seen = Counter(event.key.replace("cached_", "") for event in prof.key_averages())
    if not seen:
        warnings.warn("The profile recorded no operators", stacklevel=2)
        return False
    return Counter(expected_operators) <= seen and seen.keys().isdisjoint(unexpected_operators or ())


@functools.cache
def get_cycles_per_ms() -> float:
    """Measure how many cycles ``torch.npu._sleep`` needs to wait for a millisecond."""
    cycles = 1_000_000
    rates: list[float] = []
    for _ in range(10):
        before, after = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
        before.record()
        _sleep(cycles)
        after.record()
        after.synchronize()
        rates.append(cycles / before.elapsed_time(after))
    # Warm-up and scheduling distort a few samples.
    return statistics.median(rates)


def _create_scaling_models_optimizers(
    device: Device = "npu",
    optimizer_ctor: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> tuple[torch.nn.Module, torch.nn.Module, torch.optim.Optimizer, torch.optim.Optimizer]:
    """Return two identical models, one to train without loss scaling and one with, and then their optimizers."""
    control = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
    scaled = copy.deepcopy(control)
    options = {"lr": 1.0, **(optimizer_kwargs or {})}
    first, second = (optimizer_ctor(model.to(device).parameters(), **options) for model in (control, scaled))
    return control, scaled, first, second


def _create_scaling_case(
    device: Device = "npu",
    dtype: torch.dtype = torch.float,
    optimizer_ctor: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    optimizer_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, ...]:
    """Return the models and optimizers above, four (input, target) batches, a loss, and the step to overflow at."""
    batches = [tuple(torch.randn(8, 8, dtype=dtype, device=device) for _ in range(2)) for _ in range(4)]
    return *_create_scaling_models_optimizers(device, optimizer_ctor, optimizer_kwargs), batches, torch.nn.MSELoss(), 2
