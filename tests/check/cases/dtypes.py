"""Every row of the table, and calls as users write them."""

import torch
from aten_calls import call, callable_operators, sample
from rule_cases import Case, ones, pair, zeros
from torch.nn import functional

from torch_npu.check._rules import all_rules


def taken(rule, operator):
    """The dtype that the rule's remedy leads to."""
    if "complex64" in rule.remedy:
        return torch.float32 if operator == "abs_" else torch.complex64
    if "int64" in rule.remedy and (not operator.endswith("_") or operator.startswith("bitwise")):
        return torch.int64
    return torch.float32


def row_cases(rule):
    """Each operator with one dtype, and one operator with each."""
    first, *others = callable_operators(rule)
    for operator, dtype in [(first, dtype) for dtype in rule.dtypes] + [(name, rule.dtypes[0]) for name in others]:
        yield by_dtype(lambda x, name=operator: call(name, x), taken(rule, operator), getattr(torch, dtype))


def by_dtype(function, within, beyond):
    return Case("dtype", lambda: function(sample(within)), lambda: function(sample(beyond)))


def gradient(function):
    return lambda x: function(x.requires_grad_()).sum().backward()


def factory(function, within, beyond):
    return pair("dtype", lambda dtype: function(dtype=dtype, device="npu"), {"dtype": within}, {"dtype": beyond})


def on_dtype(dtype, within, beyond):
    """One dtype, which the first function takes and the second does not."""
    return Case("dtype", lambda: within(sample(dtype)), lambda: beyond(sample(dtype)))


FP8 = torch.float8_e4m3fn
ROWS = [rule for rule in all_rules() if rule.id == "dtype" and rule.operators != ["aten::copy_"]]

CASES = [
    *(case for rule in ROWS for case in row_cases(rule)),
    by_dtype(lambda x: x.repeat_interleave(2, dim=0), torch.int64, torch.float64),
    by_dtype(lambda x: x + 1, torch.int16, torch.uint64),
    by_dtype(lambda x: x @ x, torch.bfloat16, torch.int64),
    by_dtype(lambda x: x[[0, 2]], torch.float64, torch.complex64),
    by_dtype(lambda x: x.max(dim=1), torch.int64, torch.int32),
    by_dtype(lambda x: x.masked_fill(ones(4, dtype=torch.bool), 0), torch.int8, torch.uint8),
    by_dtype(lambda x: functional.linear(x, x, x[0]), torch.float16, torch.float64),
    by_dtype(lambda x: functional.layer_norm(x, [4]), torch.bfloat16, torch.float64),
    by_dtype(lambda x: functional.conv1d(x[None], x[..., None]), torch.float32, torch.float64),
    by_dtype(lambda x: functional.cross_entropy(x, zeros(4, dtype=torch.int64)), torch.float32, torch.float64),
    by_dtype(gradient(lambda x: x.softmax(0)), torch.float32, torch.float64),
    factory(lambda **options: torch.randint(3, 9, (4,), **options), torch.int64, torch.uint64),
    factory(lambda **options: torch.randn(4, **options), torch.float64, torch.complex64),
    factory(lambda **options: torch.zeros(4, **options), torch.uint16, torch.uint32),
    factory(lambda **options: torch.arange(4, **options), torch.int32, torch.int16),
    factory(lambda **options: torch.eye(4, **options), torch.int64, torch.float64),
    on_dtype(torch.float64, lambda x: (x * x + 1).exp().softmax(0).sum(), torch.tanh),
    on_dtype(torch.float64, torch.max, lambda x: x.max(0)),
    on_dtype(torch.float64, lambda x: x[:0].relu(), torch.relu),
    on_dtype(torch.float64, lambda x: x.var(correction=0.5), torch.var),
    on_dtype(torch.complex64, lambda x: (x * x).abs(), lambda x: x.roll(1)),
    on_dtype(torch.complex64, torch.fft.fftshift, lambda x: x.roll((2, 2), (0, 1))),
    on_dtype(torch.complex64, lambda x: x.any((0, 1)), lambda x: x.any(0)),
    on_dtype(torch.int8, lambda x: x.ceil().round().trunc(), torch.sign),
    on_dtype(torch.uint32, lambda x: torch.stack([x, x]), lambda x: torch.cat([x, x])),
    on_dtype(torch.uint32, lambda x: functional.pad(x, (1, 1)), lambda x: x.fill_(0)),
    on_dtype(FP8, lambda x: x.to("cpu", torch.float32), lambda x: x.float()),
    on_dtype(FP8, lambda x: x.copy_(torch.ones(4)), lambda x: x.copy_(ones(4))),
    on_dtype(FP8, lambda x: x.view(torch.int8)[[0]], lambda x: x[[0]]),
]
