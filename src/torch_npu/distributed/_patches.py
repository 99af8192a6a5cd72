"""What PyTorch's parallel training lacks for a device other than CUDA."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_npu._after_import import after_import


def _scale_on_npu_by_default(module: ModuleType) -> None:
    """PyTorch's default is CUDA, without which the scaler turns itself off."""
    stock = module.ShardedGradScaler.__init__

    @functools.wraps(stock)
    def initialize(self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
        stock(self, device, *args, **kwargs)

    module.ShardedGradScaler.__init__ = initialize


def _differentiate_all_gather(module: ModuleType) -> None:
    """PyTorch's gradient refuses any backend that it does not know by name."""
    stock = module._AllGatherBase.backward

    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if grad.device.type != "npu":
            return stock(ctx, grad)
        own = grad.new_empty(grad.size(0) // dist.get_world_size(ctx.group), *grad.shape[1:])
        dist.reduce_scatter_tensor(own, grad.contiguous(), group=ctx.group)
        return None, own, None

    module._AllGatherBase.backward = staticmethod(backward)


def install() -> None:
    after_import(
        {
            "torch.distributed.fsdp.sharded_grad_scaler": _scale_on_npu_by_default,
            "torch.distributed.nn.functional": _differentiate_all_gather,
            "torch.distributed.tensor": lambda _: importlib.import_module("torch_npu.distributed.tensor"),
        }
    )
