"""Trains the box head of a small detector on an NPU: given a box in a noisy image, name the shape inside it."""

# torch gains its npu attributes at run time, and Function.apply has no annotations.
# mypy: disable-error-code="attr-defined, operator, no-untyped-call"

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torch_npu
from torch_npu.contrib.module import ROIAlign

CLASSES = ("disc", "ring", "square", "cross", "triangle")
# An image is a GRID by GRID arrangement of cells with one shape in each, so shapes never overlap.
GRID = 2
CELL = 24
BATCH_SIZE = 16


def make_batch(images: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns pictures, boxes as (image, x1, y1, x2, y2) rows, and each box's class."""
    index = torch.arange(images * GRID * GRID)
    labels = torch.randint(len(CLASSES), index.shape)
    radius = torch.empty(len(index), 2).uniform_(0.25 * CELL, 0.45 * CELL)
    cell_corner = torch.stack([index % GRID, index // GRID % GRID], dim=1) * CELL
    centre = cell_corner + radius + torch.rand_like(radius) * (CELL - 2 * radius)

    # Pixel centres in coordinates where the box spans -1 to 1.
    offsets = (torch.arange(GRID * CELL) + 0.5 - centre[..., None]) / radius[..., None]
    x, y = offsets[:, 0, None, :], offsets[:, 1, :, None]
    distance, inside = torch.hypot(x, y), (x.abs() < 1) & (y.abs() < 1)
    outlines = {
        "disc": distance < 1,
        "ring": (distance < 1) & (distance > 0.55),
        "square": inside,
        "cross": inside & ((x.abs() < 0.3) | (y.abs() < 0.3)),
        "triangle": inside & (2 * x.abs() < y + 1),
    }
    masks = torch.stack([outlines[name] for name in CLASSES])[labels, index]
    pictures = masks.unflatten(0, (images, -1)).any(dim=1, keepdim=True).float()
    pictures += 0.5 * torch.randn_like(pictures)

    # Proposals in a real detector only roughly fit their objects.
    corners = torch.cat([centre - radius, centre + radius], dim=1) + torch.randn(len(index), 4)
    return pictures, torch.cat([index[:, None] // (GRID * GRID), corners], dim=1), labels


class SyncBatchNormFunction(torch.autograd.Function):
    """Synchronised batch normalisation for a world of one device."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        running_mean: torch.Tensor,
        running_var: torch.Tensor,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        mean, invstd = torch.batch_norm_stats(x, eps)
        counts = x.new_full((1,), x.numel() // x.size(1))
        # With more devices, an all_gather would supply one row of statistics and one count for each.
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, mean[None], invstd[None], running_mean, running_var, momentum, eps, counts
        )
        ctx.save_for_backward(x, weight, mean, invstd, counts.int())
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, invstd, counts = ctx.saved_tensors
        sum_dy, sum_dy_xmu, dweight, dbias = torch.batch_norm_backward_reduce(
            dy, x, mean, invstd, weight, True, True, True
        )
        # With more devices, an all_reduce would add up the two sums here.
        dx = torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts)
        return dx, dweight, dbias, None, None, None, None


class SyncBatchNorm(nn.BatchNorm2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return super().forward(x)
        y: torch.Tensor = SyncBatchNormFunction.apply(
            x, self.weight, self.bias, self.running_mean, self.running_var, self.momentum, self.eps
        )
        return y


class RMSNorm(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = torch_npu.npu_rms_norm(x, self.gamma, epsilon=1e-6)[0]
        return y


def downsampling_block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, SyncBatchNorm(outputs), nn.ReLU())


class Detector(nn.Module):
    """A two-level feature pyramid and a head that classifies each box."""

    def __init__(self, channels: int = 16, pooled: int = 5, hidden: int = 64) -> None:
        super().__init__()
        self.fine = downsampling_block(1, channels)
        self.coarse = downsampling_block(channels, channels)
        self.pool = ROIAlign((pooled, pooled), spatial_scale=0.5, sampling_ratio=2)
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(channels * pooled * pooled, hidden),
            RMSNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, len(CLASSES)),
        )

    def forward(self, pictures: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        fine = self.fine(pictures)
        features = fine + F.interpolate(self.coarse(fine), scale_factor=2, mode="nearest-exact")
        logits: torch.Tensor = self.head(self.pool(features, boxes))
        return logits


def one_versus_rest_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    signs = 2 * F.one_hot(labels, len(CLASSES)) - 1
    return -F.logsigmoid(signs * logits).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="training steps (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    print(f"device: {torch.npu.get_device_name(0)}")
    model = Detector().npu()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for step in range(1, steps + 1):
        pictures, boxes, labels = (tensor.npu() for tensor in make_batch(BATCH_SIZE))
        loss = one_versus_rest_loss(model(pictures, boxes), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step in (1, steps) or step % 10 == 0:
            print(f"step {step}  loss {loss.item():.4f}")

    model.eval()
    pictures, boxes, labels = (tensor.npu() for tensor in make_batch(256))
    with torch.no_grad():
        accuracy = (model(pictures, boxes).argmax(dim=1) == labels).float().mean().item()
    print(f"held-out accuracy {accuracy:.1%} on {len(labels)} boxes")


if __name__ == "__main__":
    main()
