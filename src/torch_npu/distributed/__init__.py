"""Upstream's additions to `torch.distributed`."""

from torch._C._distributed_c10d import _make_nccl_premul_sum as _make_hccl_premul_sum  # noqa: F401

from torch_npu.distributed.distributed_c10d import (
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
    reinit_process_group,
)

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven", "reinit_process_group"]


def is_available() -> bool:
    return True
