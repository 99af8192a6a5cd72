"""Boxes for the ROI align tests, as rows of (batch index, x1, y1, x2, y2)."""

import torch

FEATURE_SHAPE = (2, 3, 11, 14)
SCALE = 0.5

# At SCALE the features cover 28 by 22 units. The coordinates are exact in fp32, and irregular enough that no sample
# falls on the edge of the sampled region, where a rounding error would decide whether it counts.
BOXES = {
    "inside": [0, 3.28125, 2.59375, 19.90625, 15.15625],
    "whole_image": [1, 0, 0, 27.03125, 21.09375],
    "over_top_left": [1, -7.71875, -5.46875, 9.09375, 8.34375],
    "over_bottom_right": [0, 17.21875, 12.53125, 36.84375, 29.40625],
    "around_image": [1, -31.15625, -20.78125, 61.59375, 47.28125],
    "before_image": [0, -30.53125, -25.21875, -10.09375, -9.65625],
    "beyond_image": [1, 40.34375, 3.15625, 55.71875, 12.90625],
    "tiny": [0, 8.15625, 6.71875, 8.28125, 6.90625],
    "point": [1, 9.40625, 5.28125, 9.40625, 5.28125],
    "inverted": [0, 20.65625, 16.21875, 5.09375, 3.84375],
    "inverted_in_x": [1, 20.65625, 3.84375, 5.09375, 16.21875],
}


def all_boxes(dtype=torch.float32):
    return torch.tensor(list(BOXES.values()), dtype=dtype)


def random_boxes(count, shape, scale=SCALE):
    """Upright boxes in no order of image, some of them over an edge."""
    batch, _, height, width = shape
    extent = torch.tensor([width, height]) / scale
    start = (torch.rand(count, 2) - 0.15) * extent
    end = start + torch.rand(count, 2) * 0.7 * extent
    # Multiples of 2^-10 leave starts and extents exact in fp32 at a power-of-two scale.
    return torch.cat([torch.randint(batch, (count, 1)), (torch.cat([start, end], 1) * 1024).round() / 1024], 1)
