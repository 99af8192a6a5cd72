import torch
from rule_cases import ones, pair

import torch_npu


def step(dtype):
    grad, *state = (ones(4, dtype=dtype) for _ in range(4))
    torch_npu.npu_apply_adam_w(1.0, 1.0, 1e-3, 0.0, 0.9, 0.999, 1e-8, grad, None, False, False, out=tuple(state))


CASES = [
    pair("adam-w-rounded-settings", step, {"dtype": torch.float32}, {"dtype": torch.bfloat16}),
    pair("adam-w-rounded-settings", step, {"dtype": torch.float32}, {"dtype": torch.float16}),
]
