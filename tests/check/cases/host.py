from rule_cases import Case, ones

import torch_npu

CASES = [Case("host-tensor", lambda: torch_npu.npu_swiglu(ones(2, 8)), lambda: torch_npu.npu_swiglu(ones(2, 8).cpu()))]
