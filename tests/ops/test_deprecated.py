"""The deprecated operators, against NumPy and PyTorch's own on the CPU."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from op_checks import assert_identical, assert_writes_out, leaf, normal, run, to_device, uniform, wide

import torch_npu

ONE_LAYER = True, 1, 0.0, True, False, False


def assert_close(actual, expected):
    torch.testing.assert_close(wide(actual), wide(expected), rtol=1e-4, atol=1e-5)


def assert_same_with_gradients(ours, reference, *tensors):
    leaves, exact = list(map(leaf, tensors)), [wide(tensor).requires_grad_() for tensor in tensors]
    actual, expected = ours(*leaves), reference(*exact)
    assert_close(actual, expected)
    grad = normal(expected.shape)
    gradients = torch.autograd.grad(actual, leaves, grad.npu()), torch.autograd.grad(expected, exact, grad.double())
    for got, wanted in zip(*gradients, strict=True):
        assert_close(got, wanted)


def bits(mask, shape):
    flags = np.unpackbits(mask.cpu().numpy(), bitorder="little")
    return torch.from_numpy(flags[: math.prod(shape)]).view(shape)


COPIES = [
    ("npu_broadcast", ([2, 4, 5, 6],), lambda x: x.expand(2, 4, 5, 6)),
    ("npu_reshape", ([10, 12],), lambda x: x.reshape(10, 12)),
    ("npu_transpose", ([2, 0, 1],), lambda x: x.permute(2, 0, 1)),
    ("npu_transpose", ([0, 1, 2],), lambda x: x),
    ("npu_slice", ([1, 0, 2], [2, 5, 3]), lambda x: x[1:3, :, 2:5]),
    ("npu_slice", ([4, 0, 0], [0, 5, 6]), lambda x: x[4:]),
    ("npu_sort_v2", (1, True), lambda x: x.sort(1, descending=True).values),
    ("npu_confusion_transpose", ([1, 0, 2], [5, 24], True), lambda x: x.transpose(0, 1).reshape(5, 24)),
    ("npu_confusion_transpose", ([1, 0], [20, 6], False), lambda x: x.reshape(20, 6).T),
    ("npu_pad", ([1, 2, 3],), lambda x: F.pad(x, (0, 0, 3, 0, 1, 2))),
    ("npu_pad", ([],), lambda x: x),
    ("npu_dtype_cast", (torch.float32,), lambda x: x),
]


@pytest.mark.parametrize(("name", "arguments", "reference"), COPIES, ids=[case[0] for case in COPIES])
def test_copies(name, arguments, reference):
    operator, x = getattr(torch_npu, name), normal((6, 5, 4)).permute(2, 1, 0)
    assert_same_with_gradients(lambda x: operator(x, *arguments), reference, x)
    for given in (x.npu(), x.contiguous().npu()):
        result = operator(given, *arguments)
        assert result.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()
        assert result.is_contiguous() or name == "npu_sort_v2"
    if "out" in operator.overloads():
        assert_writes_out(lambda out: operator(x.npu(), *arguments, out=out), reference(x))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1:3, 0:99:2],
        np.s_[::-1, 3:0:-2, -1:-99:-1],
        np.s_[99::-3, :-2:-1],
        np.s_[-1, ..., None, 2::3],
        np.s_[None, 2, 3:1],
        np.s_[..., 0],
    ],
)
def test_indexing_is_numpys(index):
    def mask(test):
        return sum(1 << i for i, term in enumerate(index) if test(term))

    slices = [term if isinstance(term, slice) else slice(term if isinstance(term, int) else 0, 0) for term in index]
    bounds = [each.start or 0 for each in slices], [each.stop or 0 for each in slices]
    masks = [
        mask(lambda term: isinstance(term, slice) and term.start is None),
        mask(lambda term: isinstance(term, slice) and term.stop is None),
        mask(lambda term: term is ...),
        mask(lambda term: term is None),
        mask(lambda term: isinstance(term, int)),
    ]
    x = torch.arange(120).view(4, 5, 6)
    actual = run(torch_npu.npu_indexing, x, *bounds, [each.step or 1 for each in slices], *masks)
    assert_identical(actual, torch.from_numpy(x.numpy()[index].copy()))


@pytest.mark.parametrize(
    ("name", "rank"), [("npu_conv2d", 2), ("npu_conv3d", 3), ("npu_convolution", 2), ("npu_convolution", 3)]
)
@pytest.mark.parametrize("unread", [[], [3, 4]])
def test_convolutions(name, rank, unread):
    geometry = [2] * rank, [1] * rank, [1, 2, 1][:rank], 2
    assert_same_with_gradients(
        lambda *tensors: getattr(torch_npu, name)(*tensors, *(each + unread for each in geometry[:3]), geometry[3]),
        lambda *tensors: getattr(F, f"conv{rank}d")(*tensors, *geometry),
        *map(normal, [(2, 4, *[5] * rank), (6, 2, *[2] * rank), 6]),
    )


def test_the_gradients_of_a_convolution():
    x, weight, bias = (normal(shape).double().requires_grad_() for shape in [(2, 4, 7, 6), (6, 2, 3, 2), 6])
    out = F.conv2d(x, weight, bias, (2, 1), (1, 0), (1, 2), 2)
    grad = normal(out.shape)
    arguments = x.detach().float(), grad, weight.detach().float(), [2, 1], [1, 0, 9, 9], [1, 2], 2
    expected = [each.float() for each in torch.autograd.grad(out, (x, weight, bias), grad.double())]
    torch.testing.assert_close(list(run(torch_npu.npu_conv2d_backward, *arguments, [True] * 3)), expected)
    with pytest.raises(RuntimeError, match="npu_conv2d_backward: expected grad_output"):
        run(torch_npu.npu_conv2d_backward, arguments[0], grad[..., 1:], *arguments[2:], [True] * 3)


@pytest.mark.parametrize(("name", "rank"), [("npu_conv_transpose2d", 2), ("npu_convolution_transpose", 3)])
def test_transposed_convolutions(name, rank):
    padding, extra, stride, dilation = ([size] * rank for size in (0, 1, 3, 2))
    assert_same_with_gradients(
        lambda *tensors: getattr(torch_npu, name)(*tensors, padding, extra, stride, dilation, 2),
        lambda *tensors: getattr(F, f"conv_transpose{rank}d")(*tensors, stride, padding, extra, 2, dilation),
        *map(normal, [(2, 4, *[3] * rank), (4, 3, *[2] * rank), 6]),
    )


@pytest.mark.parametrize(
    ("ours", "reference", "shapes"),
    [
        (torch_npu.npu_linear, lambda x, w, b: x @ w.T + b, [(3, 5), (4, 5), 4]),
        (lambda a, b: torch_npu.npu_bmmV2(a, b, []), torch.matmul, [(2, 1, 3, 5), (4, 5, 2)]),
        (lambda a, b: torch_npu.npu_bmmV2(a, b, []), torch.matmul, [(2, 3, 5), 5]),
        (lambda a, b: torch_npu.npu_bmmV2(a, b, []), lambda a, b: (a @ b).view(1, 1), [5, 5]),
        (lambda a, b: torch_npu.npu_bmmV2(a, b, [3, 4]), lambda a, b: (a @ b).sum(0), [(2, 3, 5), (2, 5, 4)]),
        (torch_npu.npu_mish, lambda x: x * x.exp().log1p().tanh(), [37]),
        (torch_npu.npu_silu, lambda x: x * x.sigmoid(), [37]),
        (lambda x: torch_npu.npu_silu_(x * 1), lambda x: x * x.sigmoid(), [37]),
        (lambda x: torch_npu.npu_max(x, 1)[0], lambda x: x.amax(1), [(3, 7)]),
        (lambda x: torch_npu.npu_min(x, 0, True)[0], lambda x: x.amin(0, True), [(3, 7)]),
        (
            lambda x, w, b: torch_npu.npu_layer_norm_eval(x, [7], w, b, 0.1),
            lambda x, w, b: F.layer_norm(x, [7], w, b, 0.1),
            [(3, 7), 7, 7],
        ),
    ],
)
def test_layers(ours, reference, shapes):
    assert_same_with_gradients(ours, reference, *map(normal, shapes))


def test_autocast_leaves_them_alone():
    with torch.autocast("npu"):
        assert torch_npu.npu_linear(normal((3, 5)).npu(), normal((4, 5)).npu()).dtype == torch.float32


def test_indices_are_int32():
    x = normal((3, 7))
    assert_identical(run(torch_npu.npu_max, x, 1)[1], x.argmax(1).int())
    assert_identical(run(torch_npu.npu_min, x, 0)[1], x.argmin(0).int())


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32, torch.bool])
def test_cast(dtype):
    x = normal(9, std=3)
    assert_identical(run(torch_npu.npu_dtype_cast, x, dtype), x.to(dtype))
    assert_identical(run(torch_npu._npu_dtype_cast, x, dtype), x.to(dtype))


def test_writes_in_place():
    x = torch.zeros(2, 3).npu()
    assert torch_npu.one_(x) is x
    assert_identical(x, torch.ones(2, 3))
    assert torch_npu.copy_memory_(x, torch.arange(8.0).npu()) is x
    assert_identical(x, torch.arange(6.0).view(2, 3))


def test_one_hot():
    classes, expected = torch.tensor([2, -1, 0, 3]), torch.tensor([[1.0, 1, 5], [1, 1, 1], [5, 1, 1], [1, 1, 1]])
    assert_identical(run(torch_npu.npu_one_hot, classes, -1, 3, 5, 1), expected)
    assert_identical(run(torch_npu.npu_one_hot, classes, 0, 3, 5, 1), expected.T)


def test_soft_cross_entropy():
    x, labels = normal((3, 7)), normal((3, 7)).softmax(1)
    assert_same_with_gradients(
        lambda x: torch_npu.npu_softmax_cross_entropy_with_logits(x, labels.npu()),
        lambda x: F.cross_entropy(x, labels.double(), reduction="none"),
        x,
    )
    logits = leaf(x)
    torch_npu.npu_softmax_cross_entropy_with_logits(logits, 2 * labels.npu()).sum().backward()
    assert_close(logits.grad, x.softmax(1) - 2 * labels)  # the chip's, which assumes that labels sum to 1


@pytest.mark.parametrize(("count", "rows"), [(0, 1), (1, 1), (45, 3), (64, 2)])
def test_sign_bits(count, rows):
    x = normal(2 * count).round()[::2]
    packed = run(torch_npu.npu_sign_bits_pack, x, rows)
    assert_identical(packed, torch.from_numpy(np.packbits(x.numpy() >= 0, bitorder="little")).view(rows, -1))
    signs = run(torch_npu.npu_sign_bits_unpack, packed.flatten(), rows, torch.float16)
    assert_identical(signs, bits(packed, (rows, packed.shape[1] * 8)).half() * 2 - 1)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_dropout_and_its_mask(p):
    x = leaf(normal((61, 67)).T)
    y, mask = torch_npu._npu_dropout(x, p)
    assert mask.shape == (512,)
    kept = bits(mask, x.shape).double()
    assert kept.mean().item() == pytest.approx(1 - p, abs=0.03)
    factor = kept / (1 - p) if p < 1 else kept
    assert_close(y, wide(x) * factor)
    assert_close(torch.autograd.grad(y.sum(), x)[0], factor)
    assert_identical(torch_npu.npu_dropout_do_mask(x, mask, p)[0], y)


def test_dropout_of_nothing():
    assert [each.shape for each in run(torch_npu._npu_dropout, torch.ones(0, 3), 0.5)] == [(0, 3), (0,)]


def test_add_softmax_dropout():
    masks = []

    def ours(x, x1):
        mask, weights, dropped = torch_npu.npu_dropout_with_add_softmax(x, x1, 0.3, 0.5, -1)
        assert_close(weights, (x1 + 0.3 * x).softmax(-1))
        masks.append(mask.cpu())
        return dropped

    def reference(x, x1):
        return (x1 + 0.3 * x).softmax(-1) * masks[0][:210].view(x.shape) * 2

    assert_same_with_gradients(ours, reference, normal((2, 3, 5, 7)), normal((2, 3, 5, 7)))
    assert masks[0].shape == (256,)
    assert 70 < masks[0].sum() < 140


@pytest.mark.parametrize("given", [False, True])
def test_multi_head_attention(given):
    bias, masks = normal((3, 5)), [torch.randint(256, (8,)).byte().npu() if given else None]

    def ours(q, k, v, wq, wk, wv, wo, *biases):
        y, mask, *_ = torch_npu.npu_multi_head_attention(
            q, k, v, wq, wk, wv, bias.npu(), wo, *biases, masks[0], 2, 4, 5, 3, 0.5, True
        )
        masks[0] = masks[0] if given else mask
        return y

    def reference(*tensors):
        q, k, v = (F.linear(tensors[i], tensors[3 + i], tensors[7 + i]).view(2, -1, 2, 4) for i in range(3))
        weights = (torch.einsum("bthd,bshd->bhts", q, k) / 2 + bias).softmax(-1) * bits(masks[0], (2, 2, 3, 5)) * 2
        return F.linear(torch.einsum("bhts,bshd->bthd", weights, v).reshape(6, 8), tensors[6], tensors[10])

    shapes = [(6, 8), (10, 8), (10, 8), *[(8, 8)] * 4, *[8] * 4]
    assert_same_with_gradients(ours, reference, *(normal(shape, std=0.5) for shape in shapes))


@pytest.mark.parametrize("backwards", [False, True])
def test_lstm(backwards):
    def ours(x, weight, bias, h, c):
        y, hs, cs, i, g, f, o, squashed = torch_npu.npu_lstm(x, weight, bias, x[:0], h, c, *ONE_LAYER, False, backwards)
        first, last = (-1, 0) if backwards else (0, -1)
        assert_close(cs[first], f[first] * c[0] + i[first] * g[first])
        assert_close(hs, o * squashed)
        return torch.cat([y, hs[last, None], cs[last, None]])

    def reference(x, weight, bias, h, c):
        order = [0] if backwards else []
        parameters = [weight[:5].T, weight[5:].T, bias, torch.zeros_like(bias)]
        y, h, c = torch.lstm(x.flip(order), (h, c), parameters, *ONE_LAYER)
        return torch.cat([y.flip(order), h, c])

    assert_same_with_gradients(ours, reference, *map(normal, [(3, 2, 5), (9, 16), 16, (1, 2, 4), (1, 2, 4)]))


def test_gru():
    def ours(x, h, *parameters):
        y, hs, update, reset, fresh, from_state = torch_npu.npu_gru(x, h, *parameters, x[:0], *ONE_LAYER)
        assert_close(hs[0], update[0] * h[0] + (1 - update[0]) * fresh[0])
        assert_close(fresh, ((x @ parameters[0] + parameters[2])[..., 8:] + reset * from_state).tanh())
        return torch.cat([y, hs[-1:]])

    def reference(x, h, of_input, of_state, *biases):
        return torch.cat(torch.gru(x, h, [of_input.T, of_state.T, *biases], *ONE_LAYER))

    assert_same_with_gradients(ours, reference, *map(normal, [(3, 2, 5), (1, 2, 4), (5, 12), (4, 12), 12, 12]))


@pytest.mark.parametrize(
    ("name", "before", "after", "scale", "change"),
    [
        ("npu_apply_adam", (0.5, 0.75, 0.1), (None, None), 1, lambda var, g, m, root: 0.1 * m / root),
        ("npu_apply_adam", (0.5, 0.75, 0.1), (True, True), 1, lambda var, g, m, root: (0.09 * m + 0.01 * g) / root),
        ("npu_bert_apply_adam", (0.1,), (3, 4, 0.2), 0.25, lambda var, g, m, root: 0.1 * (m / root + 0.2 * var)),
        ("npu_bert_apply_adam", (0.1,), (-1, 4, 0), 1, lambda var, g, m, root: 0.1 * m / root),
        ("npu_bert_apply_adam", (0.1,), (3, 4, 0.2, 0.7, 1), 1, lambda var, g, m, root: 0.7 * m / root + 0.02 * var),
    ],
)
def test_adam(name, before, after, scale, change):
    var, m, v, grad = normal(37), normal(37), uniform(37, 0, 1), normal(37)
    state = to_device([var, m, v])
    results = getattr(torch_npu, name)(*before, 0.9, 0.99, 0.01, grad.npu(), *after, out=state)
    g = wide(grad) * scale
    m, v = wide(m).lerp(g, 0.1), wide(v).lerp(g * g, 0.01)
    for result, tensor, expected in zip(results, state, [var - change(var, g, m, v.sqrt() + 0.01), m, v], strict=True):
        assert result is tensor
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("npu_broadcast", lambda x: (x, [5, 5])),
        ("npu_reshape", lambda x: (x, [5])),
        ("npu_transpose", lambda x: (x, [0, 0])),
        ("npu_slice", lambda x: (x, [0], [1])),
        ("npu_slice", lambda x: (x, [1, 0], [3, 1])),
        ("npu_slice", lambda x: (x, [-1, 0], [1, 1])),
        ("npu_indexing", lambda x: (x, [0], [1], [0])),
        ("npu_indexing", lambda x: (x, [0], [1, 1], [1])),
        ("npu_indexing", lambda x: (x, [0] * 3, [1] * 3, [1] * 3)),
        ("npu_indexing", lambda x: (x, [3], [4], [1], 0, 0, 0, 0, 1)),
        ("npu_pad", lambda x: (x, [1] * 5)),
        ("npu_dtype_cast", lambda x: (x, torch_npu.hifloat8)),
        ("npu_one_hot", lambda x: (x, -1, -1)),
        ("npu_conv2d", lambda x: (x, x, None, [1], [0], [1], 1)),
        ("npu_linear", lambda x: (x, x.T)),
        ("npu_bmmV2", lambda x: (x.char(), x.char().T, [])),
        ("copy_memory_", lambda x: (x, x[:1])),
        ("copy_memory_", lambda x: (x, x.cpu())),
        ("_npu_dropout", lambda x: (x, 1.5)),
        ("npu_dropout_do_mask", lambda x: (x, x[0, :1].byte(), 0.5)),
        ("npu_multi_head_attention", lambda x: (*[x] * 8, *[None] * 5, 2, 2, 3, 0, 0.0, True)),
    ],
)
def test_errors_name_the_operator(name, arguments):
    with pytest.raises((RuntimeError, ValueError, IndexError), match=name):
        getattr(torch_npu, name)(*arguments(torch.ones(3, 4).npu()))
