"""Recurrent layers in half types round once, however long the sequence."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


def output_and_gradients(module, x, packed):
    output = module(pack_padded_sequence(x, [40, 7, 1], batch_first=True) if packed else x)[0]
    output = output.data if packed else output
    return [output, *torch.autograd.grad(output.sum(), list(module.parameters()))]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_results_are_the_rounded_fp64_ones(layer, dtype, packed):
    module, x = layer(5, 7, num_layers=2, batch_first=True).to(dtype), torch.randn(3, 40, 5).to(dtype)
    expected = output_and_gradients(copy.deepcopy(module).double(), x.double(), packed)
    for got, want in zip(output_and_gradients(module.npu(), x.npu(), packed), expected, strict=True):
        assert got.dtype == dtype
        torch.testing.assert_close(got.cpu().double(), want, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_inference_mode_takes_the_same_path():
    module, x = nn.GRU(5, 7).half().npu(), torch.randn(4, 3, 5).half().npu()
    with torch.inference_mode():
        inferred = module(x)[0]
    assert torch.equal(inferred, module(x)[0])
