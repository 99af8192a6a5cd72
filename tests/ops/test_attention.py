import math
import random

import pytest
import torch
import torch.nn.functional as F
from op_checks import arrange, assert_identical, each_dtype, each_layout, normal, rejected_by, threads, wide
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_npu

pytestmark = pytest.mark.usefixtures("widened_products")


def reference(query, key, value, attn_mask=None, is_causal=False, scale=None, gain=1):
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = query @ key.mT * (scale or query.size(-1) ** -0.5)
    allowed = torch.ones(scores.shape, dtype=torch.bool)
    if is_causal:
        allowed = allowed.tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        allowed = allowed & attn_mask.cpu()
    elif attn_mask is not None:
        scores = scores + wide(attn_mask)
    silent = ~allowed.any(-1, keepdim=True)
    return (scores.masked_fill(~allowed & ~silent, -math.inf).softmax(-1) * ~silent * gain) @ value


def attend(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)


def with_gradients(function, tensors, grad, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves, **options)
    return [out, *torch.autograd.grad(out, leaves, grad)]


def inputs(dtype, queries, keys, size=24, value_size=24, heads=2, group=1, layout="contiguous"):
    shapes = [(heads * group, queries, size), (heads, keys, size), (heads, keys, value_size)]
    shapes.append((heads * group, queries, value_size))
    *tensors, grad = (arrange(normal((2, *shape), dtype), layout) for shape in shapes)
    return tensors, grad


def assert_all_close(actual, exact, dtype):
    # The backward pass starts from the rounded output, so a gradient has the error of a rounding of its largest terms.
    eps = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 32)
    for ours, theirs in zip(actual, exact, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(wide(ours), theirs, rtol=0, atol=2 * eps * max(1, theirs.abs().max().item()))


def assert_attention(tensors, grad, **options):
    with torch_npu._C._OperatorLog() as log:
        actual = with_gradients(attend, tensors, grad, **options)
    assert ("after", "npu::_npu_attention_backward") in log.events
    assert_all_close(actual, with_gradients(reference, map(wide, tensors), wide(grad), **options), grad.dtype)


@each_dtype()
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "group"), [(1, 1, 1), (1, 401, 4), (205, 205, 1), (131, 37, 3), (9, 300, 2)]
)
def test_lengths_across_blocks(queries, keys, group, causal, dtype):
    assert_attention(*inputs(dtype, queries, keys, group=group), is_causal=causal)


def test_random_shapes():
    draw = random.Random(0)
    for _ in range(40):
        sizes = [draw.randint(1, draw.choice([9, 40, 110])) for _ in range(4)]
        assert_attention(
            *inputs(torch.float32, *sizes, group=draw.randint(1, 3)), is_causal=draw.random() < 0.5, scale=0.2
        )


@each_dtype()
@pytest.mark.parametrize("shape", [(13, 210), (2, 1, 1, 210), (1, 4, 13, 210), (2, 4, 13, 1)], ids=str)
def test_masks(shape, dtype):
    tensors, grad = inputs(dtype, 13, 210, group=2)
    allowed = torch.rand(shape) < 0.5
    # Rows with nothing in their first block of keys, and one with nothing at all.
    allowed[..., : shape[-1] * 19 // 20] &= torch.rand(*shape[:-1], 1) < 0.5
    allowed.view(-1, shape[-1])[0] = False
    for mask in (allowed, normal(shape, dtype), normal(shape)):
        assert_attention(tensors, grad, attn_mask=mask.npu())


@each_layout
def test_strided_arguments(layout):
    mask = arrange(normal((11, 19), torch.float16), layout)
    assert_attention(*inputs(torch.float16, 11, 19, value_size=7, layout=layout), attn_mask=mask)


@each_dtype()
@pytest.mark.parametrize("size", [5, 64])
def test_results_lie_as_their_shape_functions_say(size, dtype):
    for result in with_gradients(attend, *inputs(dtype, 7, 9, size, size, group=2)):
        assert result.transpose(1, 2).is_contiguous()


def test_scores_far_apart_do_not_overflow():
    (query, key, value), _ = inputs(torch.float32, 5, 400)
    picked = (wide(query) @ wide(key).mT).argmax(-1, keepdim=True).expand(-1, -1, -1, 24)
    torch.testing.assert_close(attend(query, key, value, scale=1e6).cpu(), value.cpu().gather(2, picked))


def test_a_nan_reaches_only_its_own_row():
    (query, key, value), _ = inputs(torch.float16, 8, 30)
    query[1, 0, 3, 5] = math.nan
    assert attend(query, key, value).isnan().any(-1).nonzero().tolist() == [[1, 0, 3]]


@each_dtype()
@pytest.mark.parametrize("causal", [False, True])
def test_backward_makes_the_same_dropout_mask(causal, dtype):
    tensors, grad = inputs(dtype, 50, 200, group=2)
    zeros = [torch.zeros_like(tensor) for tensor in tensors[:2]]

    def weights(columns):
        """Those of some keys, from a call of the same shapes, which a GPU gives to the same kernel."""
        torch.manual_seed(1)
        return attend(*zeros, columns.npu().expand(2, 2, -1, -1), dropout_p=0.25, is_causal=causal).cpu()

    kept = torch.cat([*map(weights, torch.eye(200, 216, dtype=dtype).split(24, 1))], 3)[..., :200] > 0
    torch.manual_seed(1)
    actual = with_gradients(attend, tensors, grad, dropout_p=0.25, is_causal=causal)
    exact = with_gradients(reference, map(wide, tensors), wide(grad), is_causal=causal, gain=kept.double() / 0.75)
    assert_all_close(actual, exact, dtype)


def test_dropout_is_fair_independent_and_fresh():
    zeros, identity = torch.zeros(2, 4, 128, 128, device="npu"), torch.eye(128).npu().expand(2, 4, -1, -1)
    draws = torch.stack([attend(zeros, zeros, identity, dropout_p=0.3).cpu() > 0 for _ in range(2)]).double() - 0.7
    assert abs(draws.mean()) < 4 * math.sqrt(0.21 / draws.numel())
    for dim in range(draws.dim()):
        assert abs((draws * draws.roll(1, dim)).mean()) < 6 * 0.21 / math.sqrt(draws.numel())
    assert not attend(zeros, zeros, identity, dropout_p=1).any()


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_memory_is_linear_in_the_length(dropout):
    x = normal((1, 1, 4096, 8), torch.float16).npu()
    torch_npu.npu.empty_cache()
    torch_npu.npu.reset_peak_memory_stats()
    before = torch_npu.npu.memory_reserved()
    with_gradients(attend, [x] * 3, x, dropout_p=dropout, is_causal=True)
    assert torch_npu.npu.max_memory_reserved() - before < 4096 * 4096


def test_results_do_not_depend_on_the_thread_count():
    tensors, grad = inputs(torch.float32, 250, 250)
    with threads(1):
        expected = with_gradients(attend, tensors, grad, is_causal=True)
    with threads(3):
        for ours, theirs in zip(with_gradients(attend, tensors, grad, is_causal=True), expected, strict=True):
            assert_identical(ours, theirs)


def test_a_traced_graph_gives_the_same_gradients():
    tensors, grad = inputs(torch.float16, 11, 19)
    traced = with_gradients(torch.compile(attend, backend="aot_eager"), tensors, grad)
    for ours, theirs in zip(traced, with_gradients(attend, tensors, grad), strict=True):
        assert_identical(ours, theirs)


def test_the_math_backend_has_second_derivatives():
    x = normal((1, 1, 3, 2), torch.float64).npu().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: attend(x, x, x), [x])


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_empty(queries, keys):
    tensors, _ = inputs(torch.float16, queries, keys)
    assert_identical(attend(*tensors), torch.zeros(2, 2, queries, 24, dtype=torch.float16))


def test_bad_arguments_are_refused():
    (query, key, value), _ = inputs(torch.float32, 5, 7)
    with rejected_by("dropout"):
        attend(query, key, value, dropout_p=1.5)
    with rejected_by("size"):
        attend(query, key, value, attn_mask=torch.zeros(5, 8, device="npu"))
    with rejected_by("expected value to have shape"):
        torch.ops.aten._scaled_dot_product_fused_attention_overrideable(query, key, value[:, :, 1:])
