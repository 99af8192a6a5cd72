"""Cases as rows of a table: tensors are described, and made only when a call runs."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from rule_cases import huge, ones, pair

import torch_npu


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    shape: tuple
    layout: str = "contiguous"
    is_nz: bool = False
    values: tuple | None = None

    # Each of these keeps the shape.
    transposed = property(lambda self: replace(self, layout="transposed"))
    strided = property(lambda self: replace(self, layout="strided"))
    huge = property(lambda self: replace(self, layout="huge"))
    nz = property(lambda self: replace(self, is_nz=True))

    def make(self):
        if self.values is not None:
            return torch.tensor(self.values, dtype=self.dtype).npu()
        if self.layout == "huge":
            return huge(*self.shape, dtype=self.dtype)
        if self.layout == "strided":
            return ones(*self.shape, 2, dtype=self.dtype)[..., 0]
        if self.layout == "transposed":
            *batch, rows, columns = self.shape
            return replace(self, shape=(*batch, columns, rows), layout="contiguous").make().mT
        tensor = ones(*self.shape, dtype=self.dtype)
        return _as_nz(tensor) if self.is_nz else tensor


def _as_nz(tensor):
    torch_npu.npu.config.allow_internal_format = True
    try:
        return torch_npu.npu_format_cast(tensor, 29)
    finally:
        torch_npu.npu.config.allow_internal_format = False


def _operand(dtype, *shape):
    return Operand(dtype, shape)


f16, bf16, f32, f64 = (partial(_operand, t) for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64))
i8, i32, i64 = (partial(_operand, t) for t in (torch.int8, torch.int32, torch.int64))


def holding(*values, dtype=torch.int64):
    return Operand(dtype, (len(values),), values=values)


def _make(argument):
    if isinstance(argument, list):
        return [_make(item) for item in argument]
    return argument.make() if isinstance(argument, Operand) else argument


class Call:
    """An operator with arguments that the chip accepts."""

    def __init__(self, operator, /, **arguments):
        self.operator, self.arguments = operator, arguments

    def but(self, /, **changes):
        return Call(self.operator, **(self.arguments | changes))

    def run(self, /, **changes):
        arguments = {name: _make(value) for name, value in (self.arguments | changes).items()}
        return getattr(torch.ops.npu, self.operator)(**arguments)

    def breaks(self, rule, /, **changes):
        """The case of this call, and of the same with `changes`."""
        return pair(rule, self.run, {}, changes)

    def unrun(self, rule, /, **changes):
        """The same for a call that is too large to run."""
        return pair(rule, self.run, {}, changes, stop_at=f"npu::{self.operator}")
