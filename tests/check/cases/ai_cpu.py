import torch
from rule_cases import Case, huge, ones

LARGE = 2**20


def by_dtype(function, within, beyond, size=4):
    return Case("ai-cpu", lambda: function(ones(size, dtype=within)), lambda: function(ones(size, dtype=beyond)))


def by_size(function, dtype, size=LARGE):
    return Case("ai-cpu", lambda: function(huge(size - 1, dtype=dtype)), lambda: function(huge(size, dtype=dtype)))


def counts(size=LARGE):
    return huge(size, dtype=torch.bool)


CASES = [
    *(by_dtype(torch.sort, torch.float32, dtype) for dtype in (torch.bool, torch.uint8, torch.int16, torch.int32)),
    by_dtype(torch.argsort, torch.bfloat16, torch.int64),
    by_dtype(lambda x: x.argsort(stable=True), torch.float16, torch.int32),
    by_size(torch.sort, torch.int64, size=2),
    by_dtype(lambda x: x.topk(2), torch.float32, torch.int32, size=LARGE),
    by_size(lambda x: x.topk(2), torch.int64),
    by_size(lambda x: x.cumsum(0), torch.bool),
    Case("ai-cpu", lambda: counts().cumsum(0, dtype=torch.int32), lambda: counts().cumsum(0, dtype=torch.int64)),
    by_dtype(lambda x: x * x, torch.complex64, torch.complex128, size=LARGE),
    *(by_size(lambda x, f=f: f(x, 2), torch.float64) for f in (torch.add, torch.sub, torch.mul, torch.div)),
    by_size(lambda x: x.cummax(0), torch.float32),
    by_size(lambda x: x.cumprod(0), torch.float32),
    by_size(lambda x: torch.linalg.svdvals(x[None]), torch.float32, size=128 * 128),
    by_size(lambda x: torch.linalg.qr(x[None]), torch.float32, size=128 * 128),
]
