import torch
import torch.distributed as dist
from rule_cases import ones, pair

from torch_npu._C import _distributed_c10d


def alone():
    return _distributed_c10d.ProcessGroupHCCL(dist.HashStore(), 0, 1)


def all_reduce(dtype=torch.int32, op=dist.ReduceOp.SUM, step=1):
    alone().allreduce(ones(8, dtype=dtype)[::step], op).wait()


def reduce_scatter(dtype):
    alone()._reduce_scatter_base(ones(4, dtype=dtype), ones(4, dtype=dtype)).wait()


CASES = [
    pair("hccl-reduction-dtype", all_reduce, {"dtype": torch.uint8}, {"dtype": torch.float64}),
    pair("hccl-reduction-dtype", reduce_scatter, {"dtype": torch.int8}, {"dtype": torch.uint8}),
    pair("hccl-bitwise", all_reduce, {"op": dist.ReduceOp.MAX}, {"op": dist.ReduceOp.BOR}),
    pair("hccl-contiguous", all_reduce, {"step": 1}, {"step": 2}),
]
