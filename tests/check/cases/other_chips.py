import torch
from rule_cases import Case, ones, pair

import torch_npu


def fp8_product():
    a, b = ones(16, 16, dtype=torch.float8_e4m3fn), ones(16, 16, dtype=torch.float8_e4m3fn).t()
    scale = ones(dtype=torch.float32)
    torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float16)


def quantize():
    torch_npu.npu_dynamic_quant(ones(2, 32))


def on_310p(call):
    return pair("no-bfloat16", call, {"dtype": torch.float16}, {"dtype": torch.bfloat16}, chip="310P3")


CASES = [
    Case("other-chip", quantize, lambda: torch_npu.npu_dynamic_mx_quant(ones(2, 32))),
    Case("other-chip", quantize, lambda: torch_npu.npu_mhc_sinkhorn(ones(2, 4, 4))),
    Case("other-chip", quantize, lambda: torch_npu.npu_moe_update_expert(ones(2, 4), ones(4, 2))),
    Case("other-chip", lambda: ones(16, 16) @ ones(16, 16), fp8_product),
    on_310p(lambda dtype: ones(2, 16, dtype=dtype) @ ones(16, 16, dtype=dtype)),
    on_310p(lambda dtype: torch.conv2d(ones(1, 2, 4, 4, dtype=dtype), ones(2, 2, 3, 3, dtype=dtype))),
    on_310p(lambda dtype: torch_npu.npu_rms_norm(ones(2, 32, dtype=dtype), ones(32, dtype=dtype))),
]
