"""An AdamW step on one large weight."""

from functools import partial

import torch

import torch_npu
from benchmarks.harness import DTYPE_NAMES, Case, Peer, Workload, on_npu, shape_name

SHAPE = (4096, 4096)
LR, DECAY, BETA1, BETA2, EPSILON = 1e-3, 0.1, 0.9, 0.999, 1e-8


def _step(dtype: torch.dtype) -> Workload:
    var, grad, m, v = (tensor.to(dtype) for tensor in (*torch.randn(3, *SHAPE), torch.rand(SHAPE) + 0.5))
    our_grad, *out = on_npu(grad, var, m, v)
    first_step = torch.ones(())

    def stock() -> tuple[torch.Tensor, ...]:
        """What torch.optim.AdamW(fused=True) calls."""
        settings = {"lr": LR, "beta1": BETA1, "beta2": BETA2, "weight_decay": DECAY, "eps": EPSILON}
        torch.ops.aten._fused_adamw_(
            [var], [grad], [m], [v], [], [first_step], **settings, amsgrad=False, maximize=False
        )
        return var, m, v

    scalars = 1, 1, LR, DECAY, BETA1, BETA2, EPSILON
    ours = partial(torch_npu.npu_apply_adam_w, *scalars, our_grad, None, False, False, out=out)
    return Workload(ours, {Peer.EAGER: [stock]}, traffic=7 * var.nbytes)


CASES = [
    Case(f"adam_w {shape_name(SHAPE)} {DTYPE_NAMES[dtype]}", partial(_step, dtype))
    for dtype in (torch.bfloat16, torch.float32)
]
