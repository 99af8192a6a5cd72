"""A rule's test: one call on each side of its limit. The modules of cases/ list them as CASES."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Case:
    rule: str
    within: Callable[[], object]
    beyond: Callable[[], object]
    # An operator, such as "npu::npu_swiglu", at which `within` stops once it is checked: for calls too large to run.
    stop_at: str = ""
    chip: str = "910B3"


def pair(rule, call, within, beyond, **options):
    """The case for `call(**within)` and `call(**beyond)`."""
    return Case(rule, lambda: call(**within), lambda: call(**beyond), **options)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype).npu()


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).npu()


def huge(*shape, dtype=torch.float16):
    """Any shape on one element's memory, for a case with `stop_at`."""
    return zeros(dtype=dtype).expand(shape)
