"""Convolutions of half types, forward plus backward, beside PyTorch's fp32 ones."""

from functools import partial

import torch

from benchmarks.harness import DTYPE_NAMES, HALF_TYPES, NEAR_FLOAT_SPEED, Case, Workload, beside_float, shape_name

# The input's shape, the weight's, the stride, and whether it is transposed.
LAYERS = {
    "3x3": ((8, 128, 28, 28), (128, 128, 3, 3), 1, False),
    "3x3 stride 2": ((8, 128, 56, 56), (256, 128, 3, 3), 2, False),
    "1x1": ((8, 256, 28, 28), (512, 256, 1, 1), 1, False),
    "4x4 transposed": ((8, 128, 16, 16), (128, 128, 4, 4), 2, True),
}


def _layer(name: str, dtype: torch.dtype) -> Workload:
    x_shape, weight_shape, stride, transposed = LAYERS[name]
    options = ([stride] * 2, [(weight_shape[-1] - 1) // 2] * 2, [1, 1], transposed, [0, 0], 1)

    def both_passes(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> list[torch.Tensor]:
        gradients = torch.ops.aten.convolution_backward(dy, x, weight, None, *options, [True, True, False])
        return [torch.convolution(x, weight, None, *options), *gradients[:2]]

    x, weight = torch.randn(x_shape), torch.randn(weight_shape)
    dy = torch.randn_like(torch.convolution(x, weight, None, *options))
    return beside_float(both_passes, x.to(dtype), weight.to(dtype), dy.to(dtype))


CASES = [
    Case(f"conv2d {name} {shape_name(shape)} {DTYPE_NAMES[dtype]}", partial(_layer, name, dtype), NEAR_FLOAT_SPEED)
    for name, (shape, *_) in LAYERS.items()
    for dtype in HALF_TYPES
]
