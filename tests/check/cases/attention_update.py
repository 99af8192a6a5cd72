import torch
from rule_cases import pair, zeros

import torch_npu


def update(parts=2, outs=None, rows=(4,), size=8, dtype=torch.float16, lse_dtype=torch.float32, update_type=0):
    lse, out = zeros(*rows, dtype=lse_dtype), zeros(*rows, size, dtype=dtype)
    return torch_npu.npu_attention_update([lse] * parts, [out] * (outs or parts), update_type)


CASES = [
    pair("attention-update-lse-dtype", update, {}, {"lse_dtype": torch.float16}),
    pair("attention-update-dtype", update, {"dtype": torch.float32}, {"dtype": torch.float64}),
    pair("attention-update-rank", update, {}, {"rows": (2, 2)}),
    pair("attention-update-head-size", update, {"size": 8}, {"size": 12}),
    pair("attention-update-head-size", update, {"size": 512}, {"size": 520}),
    pair("attention-update-parts", update, {"parts": 128}, {"parts": 129}),
    pair("attention-update-operands", update, {}, {"outs": 3}),
    pair("attention-update-operands", update, {"parts": 1}, {"parts": 0}),
    pair("attention-update-operands", update, {"update_type": 1}, {"update_type": 2}),
]
