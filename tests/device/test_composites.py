"""Composite operators that choose their path by the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


def outputs_and_gradients(module, x):
    x = x.detach().requires_grad_()
    outputs = tree_leaves(module(x))
    loss = sum(output.float().square().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, [x, *module.parameters()])]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2), (torch.bfloat16, 6e-2)])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(5, 7, num_layers=2, bidirectional=True), (4, 3, 5)),
        (lambda: nn.LSTM(5, 7, bias=False, proj_size=2), (4, 3, 5)),
        (lambda: nn.GRU(5, 7, num_layers=2, batch_first=True), (4, 3, 5)),
        (lambda: nn.GRUCell(5, 1, bias=False), (3, 5)),
        (lambda: nn.LSTMCell(5, 7), (0, 5)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1), (2, 4, 5, 5)),
        (lambda: nn.ConvTranspose1d(4, 3, 3, stride=2), (2, 4, 5)),
    ],
)
def test_modules_match_fp64_on_the_cpu(make, shape, dtype, tolerance):
    module, x = make().to(dtype), torch.randn(shape).to(dtype)
    expected = outputs_and_gradients(copy.deepcopy(module).double(), x.double())
    for got, want in zip(outputs_and_gradients(module.npu(), x.npu()), expected, strict=True):
        assert got.dtype == dtype
        scale = want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_cells_have_second_derivatives(cell):
    x = torch.randn(2, 3, dtype=torch.double).npu().requires_grad_()
    assert torch.autograd.gradgradcheck(cell(3, 2).double().npu(), [x])


def test_attention_keeps_no_square_matrix():
    x = torch.randn(1, 2, 1024, 8).npu().requires_grad_()
    host = x.detach().cpu().double().requires_grad_()  # the CPU's own fp32 error can exceed the tolerance
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    for tensor in (host, x):
        F.scaled_dot_product_attention(tensor, tensor, tensor, is_causal=True).square().sum().backward()
    assert torch.npu.max_memory_allocated() - before < 1024 * 1024
    torch.testing.assert_close(x.grad.cpu(), host.grad.float())


def test_attention_gives_a_learned_mask_its_gradient():
    x, mask = torch.randn(1, 2, 6, 8), torch.randn(6, 6, requires_grad=True)
    grads = [
        torch.autograd.grad(F.scaled_dot_product_attention(*[x.to(on)] * 3, mask.to(on)).square().sum(), mask)
        for on in ("npu", "cpu")
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("classes", [-1, 7])
def test_one_hot_keeps_the_dtype(dtype, classes):
    labels = torch.randint(5, (3, 4)).t()
    actual = F.one_hot(labels.to("npu", dtype), classes)
    expected = F.one_hot(labels, classes).to(dtype)
    torch.testing.assert_close(actual.cpu(), expected, check_stride=True)


def test_one_hot_of_odd_classes():
    labels = torch.tensor([-1, 1, 2], device="npu")
    with torch.inference_mode():
        assert F.one_hot(labels, 2).tolist() == [[0, 0], [0, 1], [0, 0]]
    assert F.one_hot(labels[:0], 2).shape == (0, 2)
    for arguments, message in [((labels[:0],), "infer"), ((labels, -2), "at least -1"), ((labels * 1.0,), "Float")]:
        with pytest.raises(RuntimeError, match=message):
            F.one_hot(*arguments)


def test_device_indices_write_into_a_host_tensor():
    x, index = torch.zeros(3), torch.tensor([2, 2, 0], device="npu")
    assert x.index_put_((index,), torch.ones(3), accumulate=True).tolist() == [1, 0, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x.npu().index_put_((index,), torch.ones(3))


def test_nnpack_convolution():
    x, weight, bias = torch.randn(2, 3, 7, 6), torch.randn(4, 3, 3, 2), torch.randn(4)
    actual = torch._nnpack_spatial_convolution(x.npu(), weight.npu(), bias.npu(), [1, 2], [2, 1])
    torch.testing.assert_close(actual.cpu(), torch.conv2d(x, weight, bias, [2, 1], [1, 2]))
