import torch
from rule_cases import ones, pair, zeros

import torch_npu


def sample(shape=(2, 4), dtype=torch.float16, p=None, index=torch.int32, k=1):
    limits = torch.full((2,), k, dtype=index).npu()
    return torch_npu.npu_top_k_top_p(zeros(*shape, dtype=dtype), ones(2, dtype=p or dtype), limits)


CASES = [
    pair("top-k-top-p-dtype", sample, {"dtype": torch.float32}, {"dtype": torch.float64}),
    pair("top-k-top-p-dtype", sample, {"index": torch.int32}, {"index": torch.int64}),
    pair("top-k-top-p-p-dtype", sample, {"p": torch.float16}, {"p": torch.float32}),
    pair("top-k-top-p-shapes", sample, {"shape": (2, 4)}, {"shape": (3, 4)}),
    pair("top-k-top-p-shapes", sample, {"k": 4}, {"k": 5}),
]
