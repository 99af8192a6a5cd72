import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torch_npu.npu import amp

each_half_type = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def randn(*shape, dtype=torch.float32, **options):
    return torch.randn(*shape, device="npu", dtype=dtype, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_lists_are_those_of_cuda_less_the_chips_exceptions():
    def listed(key):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}

    cuda = {name for name in listed("AutocastCUDA") if not any(word in name for word in ("cudnn", "imname", "names"))}
    exceptions = {"rms_norm", "linalg_vecdot", "vdot", *(name for name in cuda if "upsample" in name)}
    exceptions.add("linalg_matrix_sqrth")  # newer than the chip's lists
    fast_paths = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
    assert listed("AutocastPrivateUse1") == (cuda - exceptions) | fast_paths


@each_half_type
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(3, 4), (4, 5)]),
        (F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (F.conv2d, [(1, 2, 5, 5), (3, 2, 3, 3)]),
        (functools.partial(torch.einsum, "ij,kj->ik"), [(3, 4), (5, 4)]),
        (F.scaled_dot_product_attention, [(1, 2, 5, 8)] * 3),
    ],
)
def test_products_run_in_half_precision(function, shapes, dtype):
    inputs = [randn(*shape, requires_grad=True) for shape in shapes]
    expected = function(*(tensor.to(dtype) for tensor in inputs))
    with torch.autocast("npu", dtype):
        actual = function(*inputs)
    assert_same(actual, expected)
    assert_same(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@each_half_type
@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.sum,
        lambda x: x**3,
        lambda x: x.softmax(1),
        lambda x: x.cumsum(0),
        lambda x: F.layer_norm(x, [4]),
        lambda x: F.mse_loss(x, x.flip(0)),
        lambda x: torch.ops.aten.norm.Scalar(x, 3),
        lambda x: torch.ops.aten.norm.ScalarOpt_dim(x, 3, [1], True),
    ],
)
def test_sensitive_operators_run_in_float32(function, dtype):
    x = randn(3, 4, dtype=dtype)
    with torch.autocast("npu", dtype):
        actual = function(x)
    torch.testing.assert_close(actual, function(x.float()))


def test_mixed_operands_take_the_widest_type():
    half, single = randn(4, dtype=torch.float16), randn(4)
    with amp.autocast():
        mixed, halves = torch.dot(half, single), torch.dot(half, half)
        biased = F.bilinear(half, half, half.expand(4, 4, 4), single)
    assert_same(mixed, torch.dot(half.float(), single))
    assert halves.dtype == biased.dtype == torch.float16


def test_what_autocast_leaves_alone():
    half, single, double = (randn(4, 4, dtype=dtype) for dtype in (torch.float16, torch.float32, torch.float64))
    with amp.autocast():
        assert F.rms_norm(half, [4]).dtype == torch.float16
        assert F.interpolate(half[None, None], scale_factor=2).dtype == torch.float16
        assert half.sum(dtype=torch.float16).dtype == torch.float16
        assert single.int().sum().dtype == torch.int64
        assert (double @ double).dtype == double.sum().dtype == torch.float64
        assert (single.cpu() @ single.cpu()).dtype == torch.float32
        assert torch.mm(single, single, out=torch.empty_like(single)).dtype == torch.float32
        with amp.autocast(enabled=False):
            assert (single @ single).dtype == torch.float32
    with torch.autocast("cpu"):
        assert (single @ single).dtype == torch.float32


def test_binary_cross_entropy_is_refused():
    probabilities = randn(4).sigmoid()
    with amp.autocast(), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(probabilities, probabilities)


def test_a_weight_is_cast_once_a_region():
    weight, x = randn(4, 4, requires_grad=True), randn(4, 4)
    with amp.autocast():
        first, second = x @ weight, x @ weight
    assert first.grad_fn.next_functions[1][0] is second.grad_fn.next_functions[1][0]


def test_device_module_shares_pytorchs_state():
    assert torch.npu.get_amp_supported_dtype() == [torch.float16, torch.bfloat16, torch.float32]
    assert (torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()) == (False, torch.float16)
    with amp.autocast(enabled=False):  # restores the state
        torch.npu.set_autocast_enabled(True)
        torch.npu.set_autocast_dtype(torch.bfloat16)
        assert (randn(2, 2) @ randn(2, 2)).dtype == torch.bfloat16
    with amp.autocast(dtype=torch.float32):
        assert (randn(2, 2).half() @ randn(2, 2)).dtype == torch.float32


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(8, 8, 2),
        lambda: torch.nn.GRU(8, 8),
        lambda: torch.nn.RNN(8, 8),
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        lambda: torch.nn.Sequential(torch.nn.Conv1d(5, 5, 1), torch.nn.BatchNorm1d(5), torch.nn.PReLU()),
    ],
)
def test_modules_follow_float32(make, training):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), make()).npu().train(training)
    x = randn(3, 5, 8)

    def run():
        with torch.set_grad_enabled(training):
            output = model(x)
        output = (output[0] if isinstance(output, tuple) else output).float()
        return output, torch.autograd.grad(output[0].square().mean(), model[0].weight) if training else ()

    torch.testing.assert_close(amp.autocast()(run)(), run(), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_recompute_in_the_same_precision(reentrant):
    layer, x = torch.nn.Linear(4, 4).npu(), randn(3, 4, requires_grad=True)
    seen = []
    layer.register_forward_pre_hook(
        lambda *_: seen.append((torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()))
    )
    with amp.autocast(dtype=torch.bfloat16):
        output = checkpoint(layer, x, use_reentrant=reentrant)
    output.sum().backward()
    assert seen == [(True, torch.bfloat16)] * 2


@pytest.mark.parametrize(("cast_inputs", "expected"), [(None, torch.float16), (torch.float32, torch.float32)])
def test_custom_functions_run_backward_as_they_ran_forward(cast_inputs, expected):
    seen = []
    with pytest.warns(FutureWarning, match="device_type='npu'"):

        class Square(torch.autograd.Function):
            @staticmethod
            @amp.custom_fwd(cast_inputs=cast_inputs)
            def forward(ctx, x):
                return x @ x

            @staticmethod
            @amp.custom_bwd
            def backward(ctx, grad):
                seen.append((grad.float() @ grad.float()).dtype)
                return grad

    with amp.autocast():
        output = Square.apply(randn(2, 2, dtype=torch.float16, requires_grad=True))
    output.sum().backward()
    assert [output.dtype, *seen] == [expected] * 2
