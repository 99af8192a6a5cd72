from functools import partial

import torch
from rule_cases import ones, pair, zeros

import torch_npu


def call(op, shape=(2, 4), dtype=torch.float16, **settings):
    return op(zeros(*shape, dtype=dtype), **settings)


def clipped_view(step):
    return torch_npu.npu_clipped_swiglu(zeros(2, 8)[:, ::step])


def clipped_groups(shape=(1,), dtype=torch.int64):
    return torch_npu.npu_clipped_swiglu(zeros(2, 4), group_index=ones(*shape, dtype=dtype))


OPERATORS = (
    torch_npu.npu_swiglu,
    torch_npu.npu_clipped_swiglu,
    torch_npu.npu_gelu,
    torch_npu.npu_gelu_mul,
    torch_npu.npu_geglu,
    torch_npu.npu_fast_gelu,
    torch_npu.fast_gelu,
)
backward = partial(call, lambda x: torch_npu.npu_swiglu_backward(x[:, :2], x))
gelu, gelu_mul = partial(call, torch_npu.npu_gelu), partial(call, torch_npu.npu_gelu_mul)
swiglu, clipped = partial(call, torch_npu.npu_swiglu), partial(call, torch_npu.npu_clipped_swiglu)

CASES = [
    *(pair("activation-dtype", partial(call, op), {"dtype": torch.float}, {"dtype": torch.double}) for op in OPERATORS),
    pair("activation-dtype", backward, {"dtype": torch.float}, {"dtype": torch.double}),
    *(pair("rank", partial(call, op), {"shape": [2] * 8}, {"shape": [2] * 9}) for op in OPERATORS),
    pair("gelu-approximate", gelu, {"approximate": "tanh"}, {"approximate": "erf"}),
    pair("gelu-approximate", gelu_mul, {"approximate": "tanh"}, {"approximate": "erf"}),
    pair("swiglu-dim", swiglu, {"dim": -2}, {"dim": -3}),
    pair("swiglu-dim", swiglu, {"shape": (3, 4)}, {"shape": (4, 3)}),
    pair("clipped-swiglu-contiguous", clipped_view, {"step": 1}, {"step": 2}),
    pair("clipped-swiglu-group-dtype", clipped_groups, {"dtype": torch.int64}, {"dtype": torch.int32}),
    pair("clipped-swiglu-shapes", clipped, {"shape": (3, 4)}, {"shape": (4, 3)}),
    pair("clipped-swiglu-shapes", clipped_groups, {"shape": (1,)}, {"shape": (1, 1)}),
    pair("gelu-mul-rank", gelu_mul, {"shape": (1, 4)}, {"shape": (4,)}),
    pair("gelu-mul-width", gelu_mul, {"shape": (1, 1024)}, {"shape": (1, 1026)}),
    pair("gelu-mul-rows", gelu_mul, {"shape": (2, 100000, 2)}, {"shape": (3, 66667, 2)}),
    pair("gelu-mul-even", gelu_mul, {"shape": (3, 4)}, {"shape": (4, 3)}),
]
