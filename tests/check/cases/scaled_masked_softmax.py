import torch
from rule_cases import pair, zeros

import torch_npu


def softmax(h=32, w=32, masks=1, mask_dtype=torch.bool):
    return torch_npu.npu_scaled_masked_softmax(zeros(1, 2, h, w), zeros(1, masks, h, w, dtype=mask_dtype))


CASES = [
    pair("scaled-masked-softmax-width", softmax, {"w": 32}, {"w": 16}),
    pair("scaled-masked-softmax-width", softmax, {"w": 4096}, {"w": 4112}),
    pair("scaled-masked-softmax-alignment", softmax, {"w": 48}, {"w": 40}),
    pair("scaled-masked-softmax-alignment", softmax, {"h": 48}, {"h": 40}),
    pair("scaled-masked-softmax-mask", softmax, {"masks": 2}, {"masks": 3}),
    pair("scaled-masked-softmax-mask", softmax, {}, {"mask_dtype": torch.float16}),
]
