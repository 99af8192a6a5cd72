from rule_cases import pair, zeros

import torch_npu


def align(features=(1, 1, 4, 4), rois=(1, 5)):
    return torch_npu.npu_roi_align(zeros(*features), zeros(*rois), 1.0, 2, 2, 2, 0)


CASES = [
    pair("roi-align-shapes", align, {"features": (1, 1, 4, 4)}, {"features": (1, 4, 4)}),
    pair("roi-align-shapes", align, {"rois": (1, 5)}, {"rois": (5,)}),
]
