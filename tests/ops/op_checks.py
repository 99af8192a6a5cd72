"""Inputs and comparisons that the operator tests share."""

import contextlib
import math

import pytest
import torch

HALF_TYPES = [torch.float16, torch.bfloat16]
FLOAT_TYPES = [torch.float32, *HALF_TYPES, torch.float64]

# Either side of each vector width and of the unrolled loops' strides.
AWKWARD_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257]

# Rows of whole 16-byte packs, which a GPU gives to part of a warp, a warp, several warps and its largest block, and
# last a row that is too wide to stay in that block's registers.
PACKED_SHAPES = [(300, 8), (37, 72), (11, 520), (7, 2056), (3, 16_384), (3, 33_000)]

LAYOUTS = ["offset", "stepped", "padded_rows", "reversed_dims", "expanded", "channels_last"]


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def each_dtype(name="dtype", dtypes=FLOAT_TYPES):
    return pytest.mark.parametrize(name, dtypes, ids=dtype_name)


def each_shape(shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda shape: "x".join(map(str, shape)) or "scalar")


each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def accumulation_type(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def normal(shape, dtype=torch.float32, mean=0.0, std=1.0):
    return (torch.randn(shape, dtype=torch.float64) * std + mean).to(dtype)


def uniform(shape, low, high, dtype=torch.float32):
    return (torch.rand(shape, dtype=torch.float64) * (high - low) + low).to(dtype)


def wide(tensor):
    """The tensor's values in fp64 on the CPU, where the references work."""
    return tensor.detach().cpu().double()


def leaf(tensor):
    return tensor.detach().to("npu", copy=True).requires_grad_()


def arrange(tensor, layout):
    """Copies a tensor to the device with the given strides.

    Gaps hold NaN, so that a stray read shows in the result. "expanded" repeats the first slice of the last dimension.
    """
    shape, rank = tensor.shape, tensor.dim()

    def poisoned(*size):
        return torch.full(size, math.nan, dtype=tensor.dtype, device="npu")

    def stored_as(order):
        return poisoned(*(shape[dim] for dim in order)).permute([order.index(dim) for dim in range(rank)])

    if layout == "expanded":
        return tensor[..., :1].contiguous().npu().expand(shape)
    views = {
        "contiguous": lambda: poisoned(*shape),
        "offset": lambda: poisoned(tensor.numel() + 65)[1:-64].view(shape),
        "stepped": lambda: poisoned(*shape, 2)[..., 0],
        "padded_rows": lambda: poisoned(*shape[:-1], shape[-1] + 3)[..., 1:-2],
        "reversed_dims": lambda: stored_as(list(reversed(range(rank)))),
        "channels_last": lambda: stored_as([0, *range(2, rank), 1] if rank > 1 else [0]),
    }
    return views[layout]().copy_(tensor)


def each_misaligned(*tensors):
    """The tensors, with one at a time starting an element past an aligned address on the device."""
    for chosen in range(len(tensors)):
        yield [arrange(tensor, "offset") if i == chosen else tensor for i, tensor in enumerate(tensors)]


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def to_device(value, device="npu"):
    return map_tensors(lambda tensor: tensor.to(device), value)


def run(operator, *args, updates=()):
    """Calls an operator on the device and returns its results on the CPU.

    Fails if it changes any tensor argument other than the device tensors in `updates`.
    """
    args = to_device(args)
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and all(arg is not other for other in updates)]
    snapshots = [tensor.cpu() for tensor in inputs]
    results = operator(*args)
    for tensor, snapshot in zip(inputs, snapshots, strict=True):
        assert_identical(tensor, snapshot)

    def fetch(result):
        assert result.device == inputs[0].device, f"the result is on {result.device}"
        return result.cpu()

    return map_tensors(fetch, results)


def assert_identical(actual, expected):
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded(actual, exact, dtype, *, magnitude=None, ulps=4, computed_in=None):
    """Asserts that `actual` is the fp64 value `exact`, computed in fp32 (or fp64) and then rounded once to `dtype`.

    The computation may be off by `ulps` epsilons of its own type times `magnitude`. That is the result's size by
    default; where terms cancel it should be the sum of their absolute values. Infinities and NaNs must match.
    """
    assert actual.dtype == dtype, f"expected {dtype}, got {actual.dtype}"
    assert actual.shape == exact.shape, f"expected {exact.shape}, got {actual.shape}"
    stored, working = torch.finfo(dtype), torch.finfo(computed_in or accumulation_type(dtype))
    actual, rounded = wide(actual), exact.to(dtype).double()
    rounding = stored.eps / 2 * exact.abs().clamp(min=stored.tiny)
    # Vector code may flush subnormal intermediates.
    arithmetic = ulps * working.eps * (exact.abs() if magnitude is None else magnitude) + 2 * working.tiny
    allowed = rounding + arithmetic
    close = ((actual - exact).abs() <= allowed) & actual.isfinite() & exact.isfinite()
    wrong = ~(close | (actual == rounded) | (actual.isnan() & exact.isnan()))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong in shape {tuple(exact.shape)}; at {at}, "
            f"got {actual[at].item()!r}, expected {exact[at].item()!r} within {allowed[at].item():.3g}"
        )


def assert_writes_out(write, expected):
    """Asserts that `write(out)` fills an exact, an empty and a strided `out`, and nothing around it."""
    backing = torch.full((*expected.shape, 2), math.nan, dtype=expected.dtype, device="npu")
    exact_fit = torch.full(expected.shape, math.nan, dtype=expected.dtype, device="npu")
    for out in (exact_fit, backing.new_empty(0), backing[..., 0]):
        assert write(out) is out, "the result is not the out tensor"
        assert_identical(out, expected)
    assert backing[..., 1].isnan().all(), "the gaps of a strided out tensor were written"


def rejected_by(name):
    return pytest.raises(RuntimeError, match=name)


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
