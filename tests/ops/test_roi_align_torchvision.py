"""ROI align against torchvision, which needs an environment of its own and so is left out of the default run."""

import pytest
import torch
from op_checks import assert_rounded, each_dtype, leaf, normal, wide
from roi_cases import FEATURE_SHAPE, SCALE, all_boxes, random_boxes
from torchvision.ops import roi_align

import torch_npu


@each_dtype()
@pytest.mark.parametrize(("mode", "aligned"), [(0, False), (2, True)])
@pytest.mark.parametrize("samples", [0, 1, 3])
@pytest.mark.parametrize("pooled", [(7, 7), (3, 5)], ids=str)
def test_forward_and_backward_match_torchvision(pooled, samples, mode, aligned, dtype):
    x = leaf(normal((2, 19, *FEATURE_SHAPE[2:]), dtype))
    rois = torch.cat([all_boxes(), random_boxes(20, x.shape)])
    if aligned and samples == 0:
        # torchvision raises on a box inverted along one axis only, whose adaptive sample count is negative.
        rois = rois[(rois[:, 3] < rois[:, 1]) == (rois[:, 4] < rois[:, 2])]
    y = torch_npu.npu_roi_align(x, rois.npu(), SCALE, *pooled, samples, mode)
    dy = normal(y.shape, dtype)
    y.backward(dy.npu())

    their_x = wide(x).requires_grad_()
    their_y = roi_align(their_x, wide(rois), pooled, SCALE, samples, aligned)
    their_y.backward(wide(dy))

    # Sample positions are rounded at the scale of the image, so the bound follows the largest value.
    assert_rounded(y, their_y.detach(), dtype, magnitude=wide(x).abs().max(), ulps=32)
    assert_rounded(x.grad, their_x.grad, dtype, magnitude=their_x.grad.abs().max(), ulps=32)
