"""Stand-ins for PyTorch's CUDA attention kernels: their contracts in fp64, and their limits as assertions.

Memory that a real kernel leaves alone holds NaN here, and each kernel has a dropout mask of its own.
"""

import itertools
import math

import torch
from stand_in import device_like, is_aligned, stand_in, wide

HALF_TYPES = (torch.float16, torch.bfloat16)
LOG2_E = math.log2(math.e)


def weights_and_operands(query, key, value, scale, visible, bias):
    """For one sequence, with operands [positions, heads, size]. Results have their heads first."""
    group = query.size(1) // key.size(1)
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))
    key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)
    return (query @ key.mT * scale + bias).masked_fill(~visible, -math.inf), query, key, value


def attend(query, key, value, scale, visible, bias=0.0, gain=1.0):
    scores, _, _, value = weights_and_operands(query, key, value, scale, visible, bias)
    logsumexp = scores.logsumexp(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(logsumexp == -math.inf, 0)
    return (weights * gain @ value).transpose(0, 1), logsumexp[..., 0]


def differentiate(grad, query, key, value, out, logsumexp, scale, visible, bias=0.0, gain=1.0):
    """Like the kernels, this takes `out` and `logsumexp` on trust."""
    heads = key.size(1)
    scores, query, key, value = weights_and_operands(query, key, value, scale, visible, bias)
    grad, out = grad.transpose(0, 1), out.transpose(0, 1)
    weights = (scores - logsumexp[..., None]).exp()
    slopes = weights * (grad @ value.mT * gain - (grad * out).sum(-1, keepdim=True)) * scale
    shared = (slopes.mT @ query, (weights * gain).mT @ grad)
    return [x.transpose(0, 1) for x in (slopes @ key, *(x.unflatten(0, (heads, -1)).sum(1) for x in shared))]


def dropout(kernel, p, like, state=None):
    """Returns the factors for one sequence after another, given the shape of its scores.

    They follow from `state`, a seed and an offset, or else from the default generator, which then advances.
    """
    assert 0 <= p < 1
    if p == 0:
        return lambda *shape: 1.0
    source = state and torch.Generator("cuda").manual_seed(state[0]).set_offset(state[1])
    key = like.new_empty((), dtype=torch.int64).random_(generator=source).item()
    generator = torch.Generator().manual_seed(key + len(kernel))
    return lambda *shape: (torch.rand(shape, generator=generator) >= p).double() / (1 - p)


def diagonals(queries, keys):
    return torch.arange(keys) - torch.arange(queries)[:, None]


def check_operands(query, key, value, dtypes, scale):
    assert query.dtype == key.dtype == value.dtype in dtypes
    assert query.device == key.device == value.device and query.is_cuda
    assert query.size(-1) == key.size(-1) and key.shape[:-1] == value.shape[:-1]
    assert all(x.numel() > 0 and is_aligned(x) and x.size(-1) * x.itemsize % 16 == 0 for x in (query, key, value))
    assert query.size(-2) % key.size(-2) == 0 and query.size(-2) <= 65535
    assert 0 < scale < math.inf, "hidden scores are minus infinity before they are scaled"


def spans(starts, total, longest):
    assert starts.dtype == torch.int32 and starts.is_cuda and starts.is_contiguous()
    found = [slice(*pair) for pair in itertools.pairwise(starts.cpu().tolist())]
    assert all(0 < span.stop - span.start <= longest for span in found) and 0 < len(found) <= 65535
    assert total is None or (found[0].start, found[-1].stop) == (0, total), "other rows would hold anything"
    return found


def flash_sequences(query, key, value, query_starts, key_starts, max_q, max_k, scale, paged=False):
    """The indices of each sequence's queries and keys."""
    check_operands(query, key, value, HALF_TYPES, scale)
    assert key.shape == value.shape and key.size(-1) <= 256
    assert (query_starts is None) == (key_starts is None)
    if query_starts is None:
        assert query.dim() == key.dim() == 4 and len(query) == len(key) <= 65535
        assert (max_q, max_k) == (query.size(1), key.size(1))
        return [(entry, entry) for entry in range(len(query))]
    assert (query.dim(), key.dim()) == (3, 4 if paged else 3)
    key_spans = spans(key_starts, None if paged else len(key), max_k)
    return list(zip(spans(query_starts, len(query), max_q), key_spans, strict=True))


def flash_window(queries, keys, max_k, causal, left, right):
    """From the bottom right corner, with the kernel's own reading of long sides."""
    left, right = (-1 if side is None or side >= max_k else side for side in (left, right))
    right = 0 if causal else right
    if left < 0 and right < 0:
        return torch.ones(queries, keys, dtype=torch.bool)
    left, right = (max_k if side < 0 else side for side in (left, right))
    offsets = diagonals(queries, keys) - (keys - queries)
    return (offsets >= -left) & (offsets <= right)


def nans(*shape):
    return torch.full(shape, math.nan, dtype=torch.float64)


@stand_in("_flash_attention_forward")
def flash_forward(
    query, key, value, query_starts, key_starts, max_q, max_k, p, causal, debug_mask, *, scale,
    window_size_left=None, window_size_right=None, seqused_k=None, block_table=None,
):  # fmt: skip
    paged = block_table is not None
    sequences = flash_sequences(query, key, value, query_starts, key_starts, max_q, max_k, scale, paged)
    assert not debug_mask and paged == (seqused_k is not None)
    if paged:
        assert key.size(1) % 256 == 0 and block_table.stride(1) == 1 and len(block_table) == len(sequences)
        assert block_table.dtype == seqused_k.dtype == torch.int32 and block_table.is_cuda and seqused_k.is_cuda
        assert seqused_k.is_contiguous() and seqused_k.shape == (len(sequences),)
    gains = dropout("flash", p, query)
    q, k, v = wide(query), wide(key), wide(value)
    out, logsumexp = nans(*q.shape), nans(*q.shape[:-1])
    for entry, (rows, columns) in enumerate(sequences):
        if paged:
            length = seqused_k.cpu()[entry].item()
            pages = block_table.cpu()[entry, : math.ceil(length / k.size(1))]
            assert pages.min() >= 0
            cache = [x[pages].flatten(0, 1)[:length] for x in (k, v)]
        else:
            cache = [k[columns], v[columns]]
        visible = flash_window(len(q[rows]), len(cache[0]), max_k, causal, window_size_left, window_size_right)
        gain = gains(q.size(-2), *visible.shape)
        out[rows], rows_logsumexp = attend(q[rows], *cache, scale, visible, gain=gain)
        logsumexp[rows] = rows_logsumexp.t().nan_to_num(math.inf, math.inf, math.inf)
    # With pages, the kernel that splits the keys writes it in an order that depends on the shapes.
    logsumexp = nans(*logsumexp.shape) if paged else logsumexp
    return (
        torch.empty_like(query).copy_(out),
        device_like(query, logsumexp.mT, torch.float32),
        query.new_empty(2, dtype=torch.uint64),
        query.new_empty((), dtype=torch.uint64),
        query.new_empty(0),
    )


@stand_in("_flash_attention_backward")
def flash_backward(
    grad, query, key, value, out, logsumexp, query_starts, key_starts, max_q, max_k, p, causal, state, _unused, *,
    scale, window_size_left=None, window_size_right=None,
):  # fmt: skip
    sequences = flash_sequences(query, key, value, query_starts, key_starts, max_q, max_k, scale)
    assert all(x.shape == query.shape and x.dtype == query.dtype and is_aligned(x) for x in (grad, out))
    assert logsumexp.dtype == torch.float32 and logsumexp.is_cuda and logsumexp.is_contiguous()
    assert logsumexp.mT.shape == query.shape[:-1]
    assert state.dtype == torch.uint64 and state.shape == (2,) and state.is_cuda
    size = query.size(-1)
    assert size <= 192 or (size > 224 and p == 0), "sm_86, sm_89 and sm_120 lack the shared memory"
    gains = dropout("flash", p, query, state.cpu().tolist())
    g, q, k, v, o, lse = map(wide, (grad, query, key, value, out, logsumexp.mT))
    dq, dk, dv = (nans(*x.shape) for x in (q, k, v))
    for rows, columns in sequences:
        visible = flash_window(len(q[rows]), len(k[columns]), max_k, causal, window_size_left, window_size_right)
        gain = gains(q.size(-2), *visible.shape)
        dq[rows], dk[columns], dv[columns] = differentiate(
            g[rows], q[rows], k[columns], v[columns], o[rows], lse[rows].t(), scale, visible, gain=gain
        )
    return tuple(torch.empty_like(x).copy_(dx) for x, dx in ((query, dq), (key, dk), (value, dv)))


def efficient_bias(query, key, value, bias, scale):
    """Checks the operands too."""
    check_operands(query, key, value, (torch.float32, *HALF_TYPES), scale)
    assert query.dim() == key.dim() == 4 and len(query) == len(key) <= 65535 and query.size(2) == key.size(2)
    if bias is None:
        return [0.0] * len(query)
    assert bias.dtype == query.dtype and bias.is_cuda and is_aligned(bias)
    assert bias.shape == (len(query), query.size(2), query.size(1), key.size(1))
    bias = wide(bias)
    return bias.masked_fill((bias * LOG2_E).float() == -math.inf, -math.inf)


def efficient_window(queries, keys, mask_type):
    assert mask_type != 2 or keys >= queries, "the diagonal's offset is unsigned"
    return diagonals(queries, keys) <= [keys, 0, keys - queries][mask_type]


@stand_in("_efficient_attention_forward")
def efficient_forward(
    query, key, value, bias, query_starts, key_starts, max_q, max_k, p, mask_type, wants_logsumexp=False, *, scale
):
    biases = efficient_bias(query, key, value, bias, scale)
    assert wants_logsumexp and (query_starts is None) == (key_starts is None)
    if query_starts is None:
        max_q, max_k = query.size(1), key.size(1)
        sequences = [(entry, slice(None), slice(None)) for entry in range(len(query))]
    else:
        assert len(query) == 1 and bias is None and p == 0
        pairs = zip(spans(query_starts, query.size(1), max_q), spans(key_starts, key.size(1), max_k), strict=True)
        sequences = [(0, *pair) for pair in pairs]
    gains = dropout("efficient", p, query)
    q, k, v = wide(query), wide(key), wide(value)
    out, logsumexp = nans(*q.shape[:3], v.size(3)), nans(len(sequences), q.size(2), math.ceil(max_q / 32) * 32)
    for number, (entry, rows, columns) in enumerate(sequences):
        operands = q[entry, rows], k[entry, columns], v[entry, columns]
        visible = efficient_window(len(operands[0]), len(operands[1]), mask_type)
        gain = gains(q.size(2), *visible.shape)
        out[entry, rows], found = attend(*operands, scale, visible, biases[entry], gain)
        logsumexp[number, :, : len(visible)] = found.masked_fill(found == -math.inf, 0)
    results = device_like(query, out), device_like(query, logsumexp, torch.float32)
    return *results, *torch.empty(2, dtype=torch.int64), max_q, max_k


@stand_in("_efficient_attention_backward")
def efficient_backward(
    grad, query, key, value, bias, out, query_starts, key_starts, _max_q, _max_k, logsumexp, p, seed, offset, mask_type,
    of_bias, *, scale,
):  # fmt: skip
    biases = efficient_bias(query, key, value, bias, scale)
    assert query_starts is None and key_starts is None and not of_bias, "not simulated"
    batch, queries, heads, _ = query.shape
    assert all(x.shape == (batch, queries, heads, value.size(3)) and x.dtype == query.dtype for x in (grad, out))
    assert is_aligned(out) and out.is_contiguous(), "its rows' stride is taken for granted"
    assert logsumexp.dtype == torch.float32 and logsumexp.is_cuda and logsumexp.is_contiguous()
    assert logsumexp.shape == (batch, heads, math.ceil(queries / 32) * 32)
    assert seed.is_cpu and offset.is_cpu and seed.dtype == offset.dtype == torch.int64
    g, q, k, v, o, lse = map(wide, (grad, query, key, value, out, logsumexp))
    assert (lse[..., queries:] == math.inf).all(), "the padding is read"
    visible = efficient_window(queries, k.size(1), mask_type)
    gains, entries = dropout("efficient", p, query, (seed.item(), offset.item())), []
    for b in range(batch):
        gain = gains(heads, *visible.shape)
        entries.append(
            differentiate(g[b], q[b], k[b], v[b], o[b], lse[b, :, :queries], scale, visible, biases[b], gain)
        )
    return *(device_like(query, torch.stack(parts)) for parts in zip(*entries, strict=True)), None


def cudnn_operands(query, key, value, bias, p, causal, scale):
    """As [batch, positions, heads, size], and the keys that each query sees."""
    operands = [x.transpose(1, 2) for x in (query, key, value)]
    check_operands(*operands, HALF_TYPES, scale)
    assert max(key.size(3), value.size(3)) <= 128 and key.size(2) > 1
    assert bias is None and p == 0, "not simulated"
    return [*map(wide, operands)], efficient_window(query.size(2), key.size(2), int(causal))


@stand_in("_fused_sdp_choice")
def choose(query, key, value, mask=None, p=0.0, causal=False, *, scale=None, enable_gqa=False):
    """As on Ampere: cuDNN comes last, so it is chosen only if flash is switched off."""
    assert mask is None and query.dtype in HALF_TYPES and (enable_gqa or query.size(1) == key.size(1))
    backends = torch.nn.attention.SDPBackend
    use_cudnn = not torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.cudnn_sdp_enabled()
    return int(backends.CUDNN_ATTENTION if use_cudnn and key.size(2) > 1 else backends.FLASH_ATTENTION)


@stand_in("_scaled_dot_product_cudnn_attention")
def cudnn_forward(query, key, value, bias, wants_logsumexp, p=0.0, causal=False, *, scale):
    operands, visible = cudnn_operands(query, key, value, bias, p, causal, scale)
    assert wants_logsumexp
    out, logsumexp = map(
        torch.stack, zip(*(attend(*x, scale, visible) for x in zip(*operands, strict=True)), strict=True)
    )
    unused = query.new_empty((), dtype=torch.int64)
    out = torch.empty_like(query).copy_(out.transpose(1, 2))
    return (
        out,
        device_like(query, logsumexp[..., None], torch.float32),
        None,
        None,
        *visible.shape,
        unused,
        unused,
        None,
    )


@stand_in("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(
    grad, query, key, value, out, logsumexp, _seed, _offset, bias, query_starts, key_starts, max_q, max_k, p, causal, *,
    scale,
):  # fmt: skip
    operands, visible = cudnn_operands(query, key, value, bias, p, causal, scale)
    assert query_starts is None and key_starts is None and visible.shape == (max_q, max_k)
    assert logsumexp.shape == (*query.shape[:3], 1) and logsumexp.dtype == torch.float32 and logsumexp.is_contiguous()
    assert is_aligned(grad) and is_aligned(out)
    batch = zip(wide(grad).transpose(1, 2), *operands, wide(out).transpose(1, 2), wide(logsumexp)[..., 0], strict=True)
    gradients = map(torch.stack, zip(*(differentiate(*entry, scale, visible) for entry in batch), strict=True))
    pairs = zip((query, key, value), gradients, strict=True)
    return tuple(torch.empty_like(x).copy_(dx.transpose(1, 2)) for x, dx in pairs)
