"""What runs over a language model's whole vocabulary: the loss and the sampling filter."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import DTYPE_NAMES, Call, Case, Peer, Workload, compiled, on_npu, shape_name

VOCABULARY = 151936
LOSS_SHAPE, SAMPLING_SHAPE = (256, VOCABULARY), (8, VOCABULARY)
TOP_K, TOP_P = 50, 0.9


def _fused_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = torch_npu.npu_cross_entropy_loss(logits, target)[0]
    return loss[0]


def _with_gradient(loss: Call, logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    value = loss()
    assert isinstance(value, torch.Tensor)
    return value, *torch.autograd.grad(value, logits)


def _cross_entropy(dtype: torch.dtype) -> Workload:
    logits, target = torch.randn(LOSS_SHAPE).to(dtype), torch.randint(VOCABULARY, LOSS_SHAPE[:1])
    ours, our_target = on_npu(logits, target)
    ours.requires_grad_()
    logits.requires_grad_()
    return Workload(
        ours=partial(_with_gradient, partial(_fused_loss, ours, our_target), ours),
        peers={
            Peer.EAGER: [partial(_with_gradient, partial(F.cross_entropy, logits, target), logits)],
            Peer.COMPILED: [partial(_with_gradient, compiled(F.cross_entropy, logits, target), logits)],
        },
        traffic=4 * logits.nbytes,
        # Gradients come from log-probabilities near -12, which bf16 holds to 1/32.
        tolerance=0.1 if dtype == torch.bfloat16 else None,
    )


def _drop_tail(logits: torch.Tensor, ascending: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    dropped = ascending.softmax(1).cumsum(1) <= 1 - TOP_P
    return torch.full_like(logits, -torch.inf).scatter_(1, order, ascending.masked_fill(dropped, -torch.inf))


def _stock_top_k_top_p(logits: torch.Tensor) -> torch.Tensor:
    """Sorts only the k largest, which is right as long as nothing ties with the last of them."""
    values, order = logits.topk(TOP_K)
    return _drop_tail(logits, values.flip(1), order.flip(1))


def _stock_top_p(logits: torch.Tensor) -> torch.Tensor:
    return _drop_tail(logits, *logits.sort(stable=True))


def _sampling(with_k: bool) -> Workload:
    logits = torch.randn(SAMPLING_SHAPE) * 4
    ours, p, k = on_npu(logits, torch.full(SAMPLING_SHAPE[:1], TOP_P), torch.full(SAMPLING_SHAPE[:1], TOP_K).int())
    return Workload(
        ours=partial(torch_npu.npu_top_k_top_p, ours, p, k if with_k else None),
        peers={Peer.EAGER: [partial(_stock_top_k_top_p if with_k else _stock_top_p, logits)]},
        traffic=2 * logits.nbytes,
    )


CASES = [
    *(
        Case(
            f"cross_entropy forward and backward {shape_name(LOSS_SHAPE)} {DTYPE_NAMES[dtype]}",
            partial(_cross_entropy, dtype),
            uses_autograd=True,
        )
        for dtype in (torch.bfloat16, torch.float32)
    ),
    Case(f"top_k_top_p k={TOP_K} p={TOP_P} {shape_name(SAMPLING_SHAPE)} fp32", partial(_sampling, with_k=True)),
    Case(f"top_k_top_p p={TOP_P} {shape_name(SAMPLING_SHAPE)} fp32", partial(_sampling, with_k=False)),
]
