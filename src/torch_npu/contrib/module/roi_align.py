"""Region-of-interest pooling with bilinear sampling."""

from collections.abc import Sequence

import torch

__all__ = ["ROIAlign"]


class ROIAlign(torch.nn.Module):
    """Pools each box of a feature map to a fixed size, in float32. Boxes get no gradient.

    Args:
        output_size: (height, width), or one number for both.
        spatial_scale: takes box coordinates to feature-map pixels.
        sampling_ratio: samples per bin along each axis; 0 takes the bin's size, rounded up.
        aligned: whether pixel centres lie at half-integer coordinates.
    """

    def __init__(
        self, output_size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale, self.sampling_ratio, self.aligned = spatial_scale, sampling_ratio, aligned

    def forward(self, input_tensor: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        """Takes (N, C, H, W) features and (K, 5) rows of image, x1, y1, x2, y2 to (K, C, height, width)."""
        if rois.shape[1:] != (5,):
            raise ValueError(f"ROIAlign: expected rois of shape (K, 5), but got {tuple(rois.shape)}")
        size = self.output_size
        height, width = (size, size) if isinstance(size, int) else size
        end_mode = 3 if self.aligned else 0
        pooled: torch.Tensor = torch.ops.npu.npu_roi_align(
            input_tensor.float(), rois, self.spatial_scale, height, width, self.sampling_ratio, end_mode
        )
        return pooled

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
