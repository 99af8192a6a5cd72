"""diffusers calls Ascend's operators as soon as it finds the package, whichever device its tensors are on."""

import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode


class AscendCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "npu":
            self.names.add(operator.name().removeprefix("npu::"))
        return operator(*args, **(kwargs or {}))


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([10, 500]), torch.randn(2, 5, 8))


def transformer():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        caption_projection_dim=16,
        pooled_projection_dim=8,
        qk_norm="rms_norm",
    )
    return model, (torch.randn(2, 4, 8, 8), torch.randn(2, 5, 8), torch.randn(2, 8), torch.tensor([10, 500]))


def step(model, inputs):
    output = model(*inputs).sample
    output.square().mean().backward()
    return output.cpu(), {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}


def geglu_in_aten(self, x):
    value, gate = self.proj(x).chunk(2, -1)
    return value * F.gelu(gate, approximate="tanh")


# diffusers calls Ascend's operators on CPU tensors too, which works here and not on a chip.
@pytest.mark.parametrize("device", ["npu", pytest.param("cpu", marks=pytest.mark.npu_allow("host-tensor"))])
@pytest.mark.parametrize(
    ("make", "operators"),
    [(unet, {"npu_geglu", "npu_geglu_grad"}), (transformer, {"npu_rms_norm", "npu_rms_norm_backward"})],
)
def test_fused_paths_match_the_unfused_ones(make, operators, device, monkeypatch):
    model, inputs = make()
    with AscendCalls() as calls:
        actual = step(copy.deepcopy(model).to(device), [tensor.to(device) for tensor in inputs])
    assert calls.names == operators

    monkeypatch.setattr(diffusers.models.normalization, "is_torch_npu_available", lambda: False)
    monkeypatch.setattr(diffusers.models.activations.GEGLU, "forward", geglu_in_aten)
    torch.testing.assert_close(actual, step(model, inputs), rtol=1e-4, atol=1e-5)


def test_npu_attention_backend():
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    q, k, v = torch.randn(3, 2, 6, 2, 8, device="npu")
    keep = (torch.arange(6) < torch.tensor([[6], [4]])).view(2, 1, 1, 6).npu()
    with AscendCalls() as calls:
        actual = dispatch_attention_fn(q, k, v, keep, backend="_native_npu")
    assert calls.names == {"npu_fusion_attention"}
    torch.testing.assert_close(actual, dispatch_attention_fn(q, k, v, keep, backend="native"))
