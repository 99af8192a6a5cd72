"""Quantized tensors and fake quantization on npu, against the CPU."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.ao import quantization

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def per_tensor(device, dtype=torch.quint8):
    return torch.quantize_per_tensor(torch.linspace(-1, 2, 15).view(3, 5).to(device), 0.25, 2, dtype)


def per_channel(device, dtype=torch.qint8, zero_points=(0, 1, 2)):
    x, scales = torch.linspace(-1, 2, 15).view(3, 5), torch.tensor([0.1, 0.2, 0.3])
    return torch.quantize_per_channel(x.to(device), scales.to(device), torch.tensor(zero_points).to(device), 0, dtype)


def float_zero_points(device):
    return per_channel(device, torch.quint8, (10.5, 1.0, 2.0))


def assert_same(got, want, device="npu:0"):
    """Reads `got` on its own device."""
    assert (got.device, got.dtype, got.qscheme()) == (torch.device(device), want.dtype, want.qscheme())
    assert got.int_repr().tolist() == want.int_repr().tolist()
    assert got.dequantize().tolist() == want.dequantize().tolist()
    if want.qscheme() == torch.per_tensor_affine:
        assert (got.q_scale(), got.q_zero_point()) == (want.q_scale(), want.q_zero_point())
    else:
        assert got.q_per_channel_axis() == want.q_per_channel_axis()
        assert got.q_per_channel_scales().device == got.q_per_channel_zero_points().device == got.device
        torch.testing.assert_close(got.q_per_channel_scales().cpu(), want.q_per_channel_scales())


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4])
def test_every_dtype(dtype):
    assert_same(per_tensor("npu", dtype), per_tensor("cpu", dtype))


@pytest.mark.parametrize("make", [per_tensor, per_channel, float_zero_points])
def test_copies(make):
    host, x = make("cpu"), make("npu")
    buffer = io.BytesIO()
    torch.save(x, buffer)
    buffer.seek(0)
    for same in (x, host.npu(), torch.load(buffer), copy.deepcopy(x), make("npu").copy_(host)):
        assert_same(same, host)
    assert_same(x.cpu(), host, "cpu")
    assert_same(x.to("npu:1"), host, "npu:1")
    assert_same(make("npu:1").copy_(x), host, "npu:1")
    assert "device='npu:0'" in repr(x) and "quantization_scheme" in repr(x)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x.t()[1:].contiguous(),
        lambda x: x.relu_(),
        lambda x: x.copy_(x.dequantize() * 2),
        lambda x: x.resize_(4, 50).fill_(1),
        lambda x: x[:0].clone(),
        lambda x: torch.cat([x, x]),
        lambda x: torch.ops.quantized.add(x, x, 0.5, 1),
        lambda x: torch.max_pool2d(x[None], 2),
        lambda x: torch.quantize_per_tensor_dynamic(x.dequantize(), torch.qint8, False),
    ],
)
def test_operators(operator):
    assert_same(operator(per_tensor("npu")), operator(per_tensor("cpu")))


def test_views_share_memory():
    host, x = per_tensor("cpu"), per_tensor("npu")
    for tensor in (host, x):
        tensor.view(15)[3:7].fill_(1.5)
    assert_same(x, host)
    assert_same(per_channel("npu").unsqueeze(0)[:, 1:], per_channel("cpu").unsqueeze(0)[:, 1:])


def test_bad_arguments():
    x = per_tensor("npu")
    with pytest.raises(RuntimeError, match="same device"):
        torch.quantize_per_channel(x.dequantize(), torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)
    with pytest.raises(NotImplementedError, match=r"add.*quantized"):
        x + x
    x.untyped_storage().resize_(14)
    with pytest.raises(RuntimeError, match=r"dequantize.*needs 15 bytes"):
        x.dequantize()


@pytest.mark.parametrize("version", [0, 1])  # separate observers, and the fused operator
def test_quantization_aware_training(version):
    host = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 4), nn.ReLU())
    host.qconfig = quantization.get_default_qat_qconfig("x86", version)
    host, x = quantization.prepare_qat(host), torch.randn(5, 6)
    results = []
    for model, device in ((copy.deepcopy(host).npu(), "npu"), (host, "cpu")):
        outputs = [model(x.to(device) * scale) for scale in (1, 2)]
        outputs[1].square().sum().backward()
        results.append([outputs, model[1].weight.grad, model.state_dict()])
    torch.testing.assert_close(*results, check_device=False)
