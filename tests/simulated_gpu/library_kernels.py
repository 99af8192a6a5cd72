"""Stand-ins for the CUDA kernels that the CPU lacks, or has with fewer limits: products, batch norms and cells."""

import itertools
import math

import torch
from stand_in import device_like, is_aligned, stand_in, wide

HALF_TYPES = (torch.float16, torch.bfloat16)


@stand_in("mm.dtype", "bmm.dtype")
def wide_product(a, b, out_dtype):
    assert a.dtype == b.dtype in HALF_TYPES and out_dtype == torch.float32
    assert a.shape[:-2] == b.shape[:-2] and a.device == b.device
    return device_like(a, wide(a) @ wide(b), out_dtype)


@stand_in("_int_mm")
def int8_product(a, b):
    if a.dim() != 2 or b.dim() != 2 or a.size(1) != b.size(0) or not a.dtype == b.dtype == torch.int8:
        raise RuntimeError(f"_int_mm: expected int8 matrices, but got {a.dtype} {a.shape} and {b.dtype} {b.shape}")
    assert a.size(0) > 16 and all(size > 0 and size % 8 == 0 for size in b.shape)
    assert is_aligned(a) and is_aligned(b.t()), "other orders are not on every GPU"
    return device_like(a, (wide(a) @ wide(b)).long(), torch.int32)


@stand_in("_grouped_mm")
def grouped_product(a, b, offs):
    assert a.dtype == b.dtype == torch.bfloat16 and a.dim() == 2 and a.size(1) == b.size(-2)
    assert offs.dtype == torch.int32 and offs.is_cuda and offs.dim() == 1 and 0 < len(offs) < 1024
    for x in (a, b):
        assert any(is_aligned(m) and m.stride(-2) >= m.size(-1) for m in (x, x.mT))
    spans = list(itertools.pairwise([0, *offs.cpu().tolist()]))
    assert all(first <= end <= a.size(0 if b.dim() == 3 else 1) for first, end in spans)
    divides_dense = a.stride(0) == 1 if b.dim() == 3 else a.stride(0) != 1 or b.stride(0) == 1
    assert not divides_dense or all(first % 8 == 0 for first, _ in spans), "each group must begin aligned"
    assert b.size(-1) % 8 == 0, "the result's rows would be padded"
    left, right = wide(a), wide(b)
    out = torch.full((*([] if b.dim() == 3 else [len(spans)]), len(a), b.size(-1)), math.nan, dtype=torch.float64)
    assert b.dim() == 2 or len(b) == len(spans)
    for group, (first, end) in enumerate(spans):
        if b.dim() == 3:
            out[first:end] = left[first:end] @ right[group]
        elif first < end:
            out[group] = left[:, first:end] @ right[first:end]
    return device_like(a, out)


@stand_in("log_sigmoid_backward.grad_input")
def log_sigmoid_backward(grad, x, _buffer, *, grad_input):
    assert grad.dtype == x.dtype == grad_input.dtype and grad_input.shape == x.shape
    return grad_input.copy_(wide(grad) * (-wide(x)).sigmoid())


@stand_in("_log_softmax")
def log_softmax(x, dim, half_to_float):
    """A GPU sums a row as a tree, where the CPU's running sums lose digits over a vocabulary."""
    source = x.double() if x.dtype == torch.float32 else x
    return torch.ops.aten._log_softmax.out(source, dim, half_to_float, out=source.new_empty(0)).to(x.dtype)


def statistics_dtype(x):
    return torch.promote_types(x.dtype, torch.float32)


def per_channel(x, *vectors):
    """In fp64, and shaped to broadcast against x."""
    assert x.numel() > 0 and x.dim() >= 2
    assert all(v.shape == (x.size(1),) and v.dtype == statistics_dtype(x) and v.is_cuda for v in vectors)
    assert all(v.is_contiguous() for v in vectors)
    return [wide(v).view(-1, *[1] * (x.dim() - 2)) for v in vectors]


def by_channel(x):
    return x.transpose(0, 1).flatten(1)


@stand_in("batch_norm_stats")
def batch_norm_stats(x, eps):
    assert x.numel() > 0
    rows = by_channel(wide(x))
    mean, variance = rows.mean(1), rows.var(1, correction=0)
    invstd = (variance + eps).rsqrt().masked_fill((variance == 0) & (eps == 0), 0)
    return tuple(device_like(x, each, statistics_dtype(x)) for each in (mean, invstd))


@stand_in("batch_norm_elemt.out")
def batch_norm_elemt(x, weight, bias, mean, invstd, _eps, *, out):
    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    weight, bias, mean, invstd = per_channel(x, weight, bias, mean, invstd)
    return out.copy_((wide(x) - mean) * invstd * weight + bias)


@stand_in("batch_norm_backward_reduce")
def batch_norm_backward_reduce(grad, x, mean, invstd, weight, of_input, of_weight, of_bias):
    assert (grad.shape, grad.dtype) == (x.shape, x.dtype)
    mean, invstd, _ = per_channel(x, mean, invstd, weight)
    sum_dy, sum_dy_xmu = by_channel(wide(grad)).sum(1), by_channel(wide(grad) * (wide(x) - mean)).sum(1)
    results = [
        (of_input, sum_dy),
        (of_input, sum_dy_xmu),
        (of_weight, sum_dy_xmu * invstd.flatten()),
        (of_bias, sum_dy),
    ]
    return tuple(device_like(x, each, statistics_dtype(x)) if wanted else None for wanted, each in results)


@stand_in("batch_norm_backward_elemt")
def batch_norm_backward_elemt(grad, x, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    assert (grad.shape, grad.dtype) == (x.shape, x.dtype) and count.dtype == torch.int32 and count.is_cuda
    mean, invstd, weight, sum_dy, sum_dy_xmu = per_channel(x, mean, invstd, weight, sum_dy, sum_dy_xmu)
    shared = (sum_dy + (wide(x) - mean) * invstd**2 * sum_dy_xmu) / wide(count).sum()
    return torch.empty_like(x).copy_((wide(grad) - shared) * invstd * weight)


def cell_tensors(*tensors):
    """In fp64, with 0 for those that are absent."""
    given = [tensor for tensor in tensors if tensor is not None]
    assert len({(tensor.dtype, tensor.device) for tensor in given}) == 1
    return [0 if tensor is None else wide(tensor) for tensor in tensors]


def biased(input_gates, hidden_gates, state, input_bias, hidden_bias):
    assert (input_bias is None) == (hidden_bias is None)
    tensors = cell_tensors(input_gates, hidden_gates, state, input_bias, hidden_bias)
    return tensors[0] + tensors[3], tensors[1] + tensors[4], tensors[2]


def cell_results(like, *results):
    return tuple(None if result is None else device_like(like, result) for result in results)


@stand_in("_thnn_fused_lstm_cell")
def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    first, second, state = biased(input_gates, hidden_gates, cx, input_bias, hidden_bias)
    i, f, g, o = (first + second).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * state + i * g
    return cell_results(cx, o * cy.tanh(), cy, torch.cat(gates, 1))


@stand_in("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    assert grad_hy is not None or grad_cy is not None, "its results would be undefined"
    dh, dc, old, new, gates = cell_tensors(grad_hy, grad_cy, cx, cy, workspace)
    i, f, g, o = gates.chunk(4, 1)
    dc = dc + dh * o * (1 - new.tanh() ** 2)
    parts = dc * g * i * (1 - i), dc * old * f * (1 - f), dc * i * (1 - g * g), dh * new.tanh() * o * (1 - o)
    return cell_results(cx, torch.cat(parts, 1), dc * f, torch.cat(parts, 1).sum(0) if has_bias else None)


@stand_in("_thnn_fused_gru_cell")
def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    first, second, state = biased(input_gates, hidden_gates, hx, input_bias, hidden_bias)
    r, z, _ = (first + second).sigmoid().chunk(3, 1)
    hidden = second.chunk(3, 1)[2]
    n = (first.chunk(3, 1)[2] + r * hidden).tanh()
    return cell_results(hx, (1 - z) * n + z * state, torch.cat([r, z, n, state, hidden], 1))


@stand_in("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy, workspace, has_bias):
    dh, saved = cell_tensors(grad_hy, workspace)
    r, z, n, state, hidden = saved.chunk(5, 1)
    dn = dh * (1 - z) * (1 - n * n)
    shared = [dn * hidden * r * (1 - r), dh * (state - n) * z * (1 - z)]
    gates = torch.cat([*shared, dn], 1), torch.cat([*shared, dn * r], 1)
    return cell_results(grad_hy, *gates, dh * z, *(each.sum(0) if has_bias else None for each in gates))
