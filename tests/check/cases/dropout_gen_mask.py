import torch
from rule_cases import pair, zeros

import torch_npu


def generate(dtype=torch.float32, p=0.5):
    return torch_npu._npu_dropout_gen_mask(zeros(1, dtype=dtype), [4, 4], p, 1, 0)


CASES = [
    pair("dropout-gen-mask-dtype", generate, {"dtype": torch.bfloat16}, {"dtype": torch.int32}),
    pair("dropout-gen-mask-dtype", generate, {"dtype": torch.uint8, "p": 0.0}, {"dtype": torch.uint8}),
    pair("dropout-gen-mask-probability", generate, {"p": 1.0}, {"p": 1.1}),
]
