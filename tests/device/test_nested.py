"""Nested tensors on npu, against the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def nested(device, layout=torch.strided, **options):
    pieces = [torch.arange(rows * 4.0).view(rows, 4).sin() for rows in (3, 1, 5)]
    return torch.nested.nested_tensor(pieces, device=device, layout=layout, **options)


def heads(x):
    split = x.reshape(3, -1, 2, 2).transpose(1, 2)
    return split if x.layout == torch.jagged else split.contiguous()


def assert_same(got, want, device="npu:0"):
    assert got.device == torch.device(device) and got.is_nested == want.is_nested
    torch.testing.assert_close([piece.cpu() for piece in got.unbind()], list(want.unbind()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-2)])
def test_an_encoder_skips_its_padding(dtype, tolerance):
    host = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval().to(dtype)
    x, padding = torch.randn(3, 5, 8).to(dtype), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    with torch.no_grad():
        with torch_npu._C._OperatorLog() as log:
            got = copy.deepcopy(host).npu()(x.npu(), src_key_padding_mask=padding.npu())
        want = host.float()(x.float(), src_key_padding_mask=padding)
    assert ("before", "aten::_nested_tensor_from_mask") in log.events
    assert ("before", "aten::bmm") in log.events, "the layers' matrix products must reach the device's kernels"
    torch.testing.assert_close(got.cpu().float(), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x * x + x,
        lambda x: F.gelu(x).softmax(-1),
        lambda x: F.layer_norm(x, [4], torch.ones(4, device=x.device), torch.zeros(4, device=x.device)),
        lambda x: F.linear(x, torch.arange(8.0, device=x.device).view(2, 4)),
        lambda x: x.transpose(1, 2) @ x,
        lambda x: x.unsqueeze(2).clone(),
        lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3).contiguous(),
    ],
)
def test_operators_and_gradients(operator, layout):
    results = []
    for device in ("npu", "cpu"):
        x = nested(device, layout, requires_grad=True)
        y = operator(x)
        sum(piece.square().sum() for piece in y.unbind()).backward()
        results.append([y.detach(), x.grad])
    for got, want in zip(*results, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_copies(layout):
    host, x = nested("cpu", layout), nested("npu", layout)
    assert_same(host.to("npu"), host)
    assert_same(x.cpu(), host, "cpu")
    assert_same(x.to("npu:1").half(), host.half(), "npu:1")
    assert_same(x.to_padded_tensor(7), host.to_padded_tensor(7))
    assert "npu:0" in repr(x) or layout == torch.jagged


def test_views_share_memory():
    host, x = nested("cpu"), nested("npu")
    for tensor in (host, x):
        tensor[1].fill_(-2)
        tensor.values()[:2] = 9
        assert tensor.mul_(2) is tensor
    assert_same(x, host)
    dense = torch.zeros(2, 3, device="npu")
    torch.nested.as_nested_tensor(dense).fill_(1)
    assert dense.sum().item() == 6
    assert torch.nested.nested_tensor([], device="npu").clone().unbind() == ()


def test_dropout_draws_from_the_device():
    x, state = nested("npu"), torch.get_rng_state()
    results = []
    for _ in range(2):
        torch.npu.manual_seed(1)
        results.append(F.dropout(x, 0.5).values())
    assert torch.equal(*results) and (results[0] == 0).sum() > 3 and torch.equal(state, torch.get_rng_state())


def test_a_freed_buffer_raises():
    x = nested("npu")
    x.values().untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match=r"relu.*needs 144 bytes"):
        x.relu()
