"""ROIAlign as a two-stage detector uses it, on the stride-4 features of two 800x1088 images."""

import math
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import Call, Case, Peer, Workload, faster_than, on_npu, shape_name
from benchmarks.onnx_peer import onnx_operator
from torch_npu.contrib.module import ROIAlign

SHAPE = (2, 256, 200, 272)
BOXES = 512
POOLED = (7, 7)
SCALE = 0.25
OUTPUT_SHAPE = (BOXES, SHAPE[1], *POOLED)
SAMPLING_RATIOS = (2, 0)
# An fp32 sample position near 272 is only good to 3e-5, and neighbouring random features are unrelated.
TOLERANCE = 1e-3

Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _log_uniform(low: float, high: float) -> torch.Tensor:
    return torch.empty(BOXES).uniform_(math.log(low), math.log(high)).exp()


def _proposals() -> torch.Tensor:
    """Boxes inside the image and grouped by image, over the usual anchor sizes and aspect ratios."""
    image = torch.tensor([SHAPE[3], SHAPE[2]]) / SCALE
    side, stretch = _log_uniform(32, 512), _log_uniform(0.5, 2).sqrt()
    extent = torch.stack([side * stretch, side / stretch], dim=1)
    corner = torch.rand(BOXES, 2) * (image - extent)
    batch = torch.arange(BOXES) * SHAPE[0] // BOXES
    return torch.cat([batch[:, None], corner, corner + extent], dim=1)


def _torchvision_pool(sampling_ratio: int) -> Pool:
    # Imported here because torchvision does not load beside the pinned torch.
    from torchvision.ops import RoIAlign

    pool: Pool = RoIAlign(POOLED, SCALE, sampling_ratio, aligned=True)
    return pool


def _forward(peer: Peer, sampling_ratio: int) -> Workload:
    features, rois = torch.randn(SHAPE), _proposals()
    theirs: Call
    if peer is Peer.TORCHVISION:
        theirs = partial(_torchvision_pool(sampling_ratio), features, rois)
    else:
        theirs = onnx_operator(
            "RoiAlign",
            [features, rois[:, 1:], rois[:, 0].long()],
            OUTPUT_SHAPE,
            opset=16,
            coordinate_transformation_mode="half_pixel",
            output_height=POOLED[0],
            output_width=POOLED[1],
            sampling_ratio=sampling_ratio,
            spatial_scale=SCALE,
        )
    ours = partial(ROIAlign(POOLED, SCALE, sampling_ratio), *on_npu(features, rois))
    return Workload(ours, {peer: [theirs]}, tolerance=TOLERANCE)


def _training_step(pool: Pool, features: torch.Tensor, rois: torch.Tensor, dy: torch.Tensor) -> list[torch.Tensor]:
    # A fresh leaf each time, so that no call pays for accumulating into an earlier gradient.
    leaf = features.detach().requires_grad_()
    pooled = pool(leaf, rois)
    return [pooled, *torch.autograd.grad(pooled, leaf, dy)]


def _forward_and_backward(sampling_ratio: int) -> Workload:
    inputs = (torch.randn(SHAPE), _proposals(), torch.randn(OUTPUT_SHAPE))
    return Workload(
        ours=partial(_training_step, ROIAlign(POOLED, SCALE, sampling_ratio), *on_npu(*inputs)),
        peers={Peer.TORCHVISION: [partial(_training_step, _torchvision_pool(sampling_ratio), *inputs)]},
        tolerance=TOLERANCE,
    )


def _name(direction: str, sampling_ratio: int) -> str:
    return f"roi_align {direction} {BOXES} boxes on {shape_name(SHAPE)} fp32, sampling {sampling_ratio}"


CASES = [Case(_name("forward", ratio), partial(_forward, Peer.ONNX, ratio)) for ratio in SAMPLING_RATIOS]

VISION_CASES = [
    *(Case(_name("forward", ratio), partial(_forward, Peer.TORCHVISION, ratio)) for ratio in SAMPLING_RATIOS),
    *(
        Case(
            _name("forward+backward", ratio),
            partial(_forward_and_backward, ratio),
            faster_than(Peer.TORCHVISION, 6),
            uses_autograd=True,
        )
        for ratio in SAMPLING_RATIOS
    ),
]
