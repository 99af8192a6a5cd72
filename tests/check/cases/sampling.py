import torch
from rule_cases import ones, pair, zeros

import torch_npu


def sample(shape=(2, 4), dtype=torch.float16, p=None, index=torch.int32, k=1):
    limits = torch.full((2,), k, dtype=index).npu()
    return torch_npu.npu_top_k_top_p(zeros(*shape, dtype=dtype), ones(2, dtype=p or dtype), limits)


CASES = [
    pair("top-k-top-p-dtype", sample, dict(dtype=torch.float32), dict(dtype=torch.float64)),
    pair("top-k-top-p-dtype", sample, dict(index=torch.int32), dict(index=torch.int64)),
    pair("top-k-top-p-p-dtype", sample, dict(p=torch.float16), dict(p=torch.float32)),
    pair("top-k-top-p-shapes", sample, dict(shape=(2, 4)), dict(shape=(3, 4))),
    pair("top-k-top-p-shapes", sample, dict(k=4), dict(k=5)),
]
