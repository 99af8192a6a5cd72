import torch
import torch.nn.functional as F
from rule_cases import Case, ones, pair, zeros

import torch_npu

LAST = torch.channels_last


def stored(format, *shape):
    return torch_npu.empty_with_format(shape, dtype=torch.float16, device="npu", acl_format=format).fill_(1)


def private(call, *shape, format=torch_npu.Format.FRACTAL_NZ):
    return Case("private-format", lambda: call(ones(*shape)), lambda: call(stored(format, *shape)))


def laid_out(call, beyond=LAST):
    return pair("channels-last", call, {"format": torch.contiguous_format}, {"format": beyond})


def older_kernels():
    weight = stored(torch_npu.Format.FRACTAL_NZ, 16, 32)
    (ones(4, 16) @ weight, weight + 1, weight.sort(), torch_npu.npu_rms_norm(weight, ones(32)))


def ignored():
    images = ones(2, 3, 4, 4)
    (images.clone(memory_format=LAST), torch.empty_like(images, memory_format=LAST))
    torch.zeros_like(images, memory_format=LAST)


def permuted_images():
    """NHWC data viewed as NCHW has the strides of channels_last, which PyTorch's composites pass on."""
    images = ones(2, 8, 8, 4, dtype=torch.float32).requires_grad_()
    layers = torch.nn.Sequential(
        torch.nn.ZeroPad2d(1),
        torch.nn.Conv2d(4, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.GroupNorm(2, 4),
        torch.nn.MaxPool2d(2),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.PixelShuffle(2),
        torch.nn.AdaptiveAvgPool2d(1),
    )
    permuted = images.permute(0, 3, 1, 2)
    layers.npu()(permuted.contiguous(memory_format=LAST)).half().sum().backward()
    F.group_norm((permuted + 1)[:, :2], 2)


CASES = [
    private(torch.aminmax, 16, 32),
    private(torch.signbit, 16, 32),
    private(lambda x: F.interpolate(x, scale_factor=2, mode="nearest-exact"), 1, 2, 4, 4, format=3),
    private(lambda x: torch._foreach_mul_([ones(4), x], 2), 16, 32),
    private(torch_npu.npu_swiglu, 16, 32),
    private(torch_npu.npu_dynamic_quant, 16, 32),
    Case("private-format", older_kernels, lambda: stored(torch_npu.Format.FRACTAL_NZ, 16, 32).nansum()),
    laid_out(lambda format: ones(2, 3, 4, 4).to(memory_format=format, copy=True)),
    laid_out(lambda format: torch.ones(2, 3, 4, 4).to("npu", memory_format=format)),
    laid_out(lambda format: ones(2, 3, 4, 4).to("cpu", memory_format=format)),
    laid_out(lambda format: torch.nn.Conv2d(3, 4, 3).npu().to(memory_format=format)),
    laid_out(lambda format: ones(2, 3, 4, 4).mT.contiguous(memory_format=format)),
    laid_out(lambda format: ones(2, 3, 4, 4, 4).contiguous(memory_format=format), torch.channels_last_3d),
    laid_out(lambda format: torch.empty(2, 3, 4, 4, device="npu", memory_format=format)),
    laid_out(lambda format: zeros(0).resize_as_(ones(2, 3, 4, 4), memory_format=format)),
    Case("channels-last", ignored, lambda: ones(2, 3, 4, 4).half(memory_format=LAST)),
    Case("channels-last", permuted_images, lambda: ones(2, 3, 4, 4).contiguous(memory_format=LAST)),
]
