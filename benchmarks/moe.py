"""The parts of a mixture-of-experts layer, at the sizes of Qwen3-30B-A3B."""

from functools import partial

import torch

import torch_npu
from benchmarks.harness import AT_GPU_BANDWIDTH, Case, Peer, Target, Workload, compiled, faster_than, on_npu

TOKENS, HIDDEN, EXPERTS, K = 4096, 2048, 128, 8

NEAR_COPY_SPEED = Target(
    "≥ 60% of copy, ahead of all",
    lambda timings: (timings.share_of_copy or 0.0) >= 0.6 and timings.ours < min(timings.peers.values()),
)
NEAR_FLOAT_SPEED = faster_than(Peer.FLOAT, 0.8)


def _choices(tokens: int, experts: int) -> torch.Tensor:
    return torch.rand(tokens, experts).topk(K).indices


def _stock_permute(tokens: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return tokens.index_select(0, ids.flatten().argsort(stable=True) // K)


def _stock_unpermute(rows: torch.Tensor, sorted_indices: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
    return (rows.index_select(0, sorted_indices).view(-1, K, HIDDEN) * probs.unsqueeze(2)).sum(1)


def _permute() -> Workload:
    inputs = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16), _choices(TOKENS, EXPERTS)
    return Workload(
        partial(torch_npu.npu_moe_token_permute, *on_npu(*inputs)),
        {Peer.EAGER: [partial(_stock_permute, *inputs)], Peer.COMPILED: [compiled(_stock_permute, *inputs)]},
        traffic=(1 + K) * inputs[0].nbytes,
    )


def _unpermute() -> Workload:
    rows = torch.randn(TOKENS * K, HIDDEN, dtype=torch.bfloat16)
    sorted_indices = _choices(TOKENS, EXPERTS).flatten().argsort(stable=True).argsort().int()
    inputs = rows, sorted_indices, torch.rand(TOKENS, K, dtype=torch.bfloat16)
    return Workload(
        partial(torch_npu.npu_moe_token_unpermute, *on_npu(*inputs)),
        {Peer.EAGER: [partial(_stock_unpermute, *inputs)], Peer.COMPILED: [compiled(_stock_unpermute, *inputs)]},
        traffic=rows.nbytes + rows.nbytes // K,
    )


def _stock_gating(logits: torch.Tensor) -> torch.Tensor:
    """Only the weights are compared, since topk orders tied experts as it likes."""
    return logits.softmax(1, dtype=torch.float32).topk(K).values.to(logits.dtype)


def _gating() -> Workload:
    logits = torch.randn(TOKENS, EXPERTS, dtype=torch.bfloat16)
    return Workload(
        partial(torch_npu.npu_moe_gating_top_k_softmax, *on_npu(logits), k=K),
        {Peer.EAGER: [partial(_stock_gating, logits)]},
    )


def _stock_products(lefts: list[torch.Tensor], rights: list[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """Into memory that is already mapped, which spares PyTorch a concatenation and its page faults."""
    parts = out.view(-1, out.shape[-1]).split([len(left) for left in lefts])
    for left, right, part in zip(lefts, rights, parts, strict=True):
        torch.mm(left, right, out=part)
    return out


def _grouped(tokens: int, experts: int, k: int, n: int, kind: str) -> Workload:
    """`kind` is N or T for the order of the weights, or "weight gradient"."""
    counts = _choices(tokens, experts).flatten().bincount(minlength=experts)
    sizes = counts.tolist()
    x = torch.randn(tokens * K, k, dtype=torch.bfloat16)
    if kind == "weight gradient":
        x, weight = x.T, torch.randn(tokens * K, n, dtype=x.dtype)
        operands = x.float().split(sizes, 1), weight.float().split(sizes), torch.zeros(experts, k, n)
    else:
        weight = torch.randn(experts, k, n, dtype=x.dtype)
        weight = weight if kind == "N" else weight.view(experts, n, k).mT
        operands = x.float().split(sizes), weight.float().unbind(), torch.zeros(tokens * K, n)
    x, weight, counts = on_npu(x, weight, counts)
    settings = {"group_list": counts, "group_list_type": 1, "group_type": 2 * (weight.dim() == 2), "split_item": 2}
    return Workload(
        partial(torch_npu.npu_grouped_matmul, [x], [weight], **settings),
        {Peer.FLOAT: [partial(_stock_products, *operands)]},
    )


CASES = [
    Case(f"moe gating {TOKENS}x{EXPERTS} top-{K} bf16", _gating),
    Case(f"moe permute {TOKENS}x{HIDDEN} top-{K} bf16", _permute, NEAR_COPY_SPEED, gpu_target=AT_GPU_BANDWIDTH),
    Case(f"moe unpermute {TOKENS}x{HIDDEN} top-{K} bf16", _unpermute, NEAR_COPY_SPEED, gpu_target=AT_GPU_BANDWIDTH),
    *(
        Case(
            f"grouped_matmul {tokens * K} rows, {experts} of {k}x{n}, {kind} bf16",
            partial(_grouped, tokens, experts, k, n, kind),
            NEAR_FLOAT_SPEED,
        )
        for tokens, experts, k, n, kind in [
            (256, 16, HIDDEN, 768, "N"),
            (256, 16, HIDDEN, 768, "T"),
            (256, 16, HIDDEN, 768, "weight gradient"),
            (4, 32, HIDDEN, 768, "T"),
            (256, EXPERTS, 256, 128, "T"),
        ]
    ),
]
