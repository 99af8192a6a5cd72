"""Nearest-exact 2-D upsampling."""

import math
from functools import partial

import torch

from benchmarks.harness import (
    AT_GPU_BANDWIDTH,
    DTYPE_NAMES,
    Case,
    Peer,
    Workload,
    compiled,
    faster_than,
    on_npu,
    shape_name,
)
from benchmarks.onnx_peer import onnx_operator

Shape = tuple[int, ...]

# Input shape, output height and width, dtype. The first is one step of a feature pyramid's top-down path.
DOUBLING = ((2, 256, 100, 136), (200, 272), torch.float32)
# The large shapes of the acceptance programs: extreme ratios, very long rows and very short ones.
IRREGULAR = [
    ((4, 1, 20, 30), (368, 779), torch.float32),
    ((5, 2, 16, 14), (512, 512), torch.float16),
    ((6, 6, 30, 20), (208, 432), torch.bfloat16),
    ((2, 2, 26, 3441), (38, 9234), torch.float32),
    ((7, 6, 16, 14777), (45, 12768), torch.float16),
    ((1, 5, 5663, 2), (8779, 6), torch.bfloat16),
]


def _forward(shape: Shape, size: Shape, dtype: torch.dtype) -> Workload:
    forward = torch.ops.aten._upsample_nearest_exact2d.default
    x = torch.randn(shape).to(dtype)
    output_shape = (*shape[:2], *size)
    resize = partial(onnx_operator, "Resize", [x, None, None, torch.tensor(output_shape)], output_shape, mode="nearest")
    return Workload(
        ours=partial(forward, *on_npu(x), size),
        peers={
            Peer.EAGER: [partial(forward, x, size)],
            Peer.COMPILED: [compiled(lambda x: forward(x, size), x)],
            Peer.ONNX: [
                resize(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"),
                # The same result at whole-number ratios, and the spelling that has a fast path for doubling.
                resize(coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
            ],
        },
        traffic=x.nbytes + math.prod(output_shape) * dtype.itemsize,
    )


def _backward(shape: Shape, size: Shape, dtype: torch.dtype) -> Workload:
    backward = torch.ops.aten._upsample_nearest_exact2d_backward.default
    dy = torch.randn(*shape[:2], *size).to(dtype)
    return Workload(
        ours=partial(backward, *on_npu(dy), size, shape),
        peers={
            Peer.EAGER: [partial(backward, dy, size, shape)],
            Peer.COMPILED: [compiled(lambda dy: backward(dy, size, shape), dy)],
        },
        traffic=dy.nbytes + math.prod(shape) * dtype.itemsize,
    )


def _name(direction: str, shape: Shape, size: Shape, dtype: torch.dtype) -> str:
    return f"upsample {direction} {shape_name(shape)} to {shape_name(size)} {DTYPE_NAMES[dtype]}"


CASES = [
    Case(_name("forward", *DOUBLING), partial(_forward, *DOUBLING)),
    *(
        Case(
            _name("backward", *problem),
            partial(_backward, *problem),
            faster_than(Peer.EAGER, 3),
            gpu_target=AT_GPU_BANDWIDTH,
        )
        for problem in [DOUBLING, *IRREGULAR]
    ),
]
