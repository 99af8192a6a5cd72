"""Every operator of the table with 8 and 9 dimensions, and the ways to copy."""

import torch
from aten_calls import call, callable_operators, sample
from rule_cases import Case

from torch_npu.check._rules import all_rules


def of_rank(rank, dtype=torch.float32):
    return sample(dtype, (1,) * (rank - 2) + (2, 2))


def by_rank(function, dtype=torch.float32):
    return Case("rank", lambda: function(of_rank(8, dtype)), lambda: function(of_rank(9, dtype)))


def operator_case(name):
    return by_rank(lambda x: call(name, x), torch.int32 if name.startswith("bitwise") else torch.float32)


def on_nine(within, beyond):
    return Case("rank", lambda: within(of_rank(9)), lambda: beyond(of_rank(9)))


ROWS = [rule for rule in all_rules() if rule.id == "rank" and rule.operators[0].startswith("aten::")]
OPERATORS = [name for rule in ROWS for name in callable_operators(rule)]

CASES = [
    *(operator_case(name) for name in OPERATORS if name != "copy_"),
    by_rank(lambda x: x.mT.reshape(-1)),
    by_rank(lambda x: x.mT.contiguous()),
    by_rank(lambda x: x.mT.copy_(x.cpu())),
    by_rank(lambda x: x.half()),
    by_rank(lambda x: x.repeat([2] * x.ndim)),
    by_rank(lambda x: x.repeat_interleave(2, dim=0)),
    on_nine(lambda x: x.cpu().npu(), lambda x: x.mT.cpu()),
    on_nine(lambda x: x.to("cpu", torch.float16), lambda x: x.to(torch.float16)),
    on_nine(lambda x: x.to("cpu", copy=True).mT.contiguous().npu(), lambda x: x.clone()),
    on_nine(lambda x: torch.zeros(x.shape, device="npu").mT.unsqueeze(0), lambda x: x.fill_(1)),
    on_nine(lambda x: x.sort(), lambda x: x.topk(1)),
    on_nine(lambda x: x * 2, lambda x: x * x),
    on_nine(lambda x: x[:0] + 1, lambda x: x + 1),
]
