"""SyncBatchNorm operators. Stock PyTorch lacks them on the CPU, so the peers are equivalent formulas."""

from functools import partial

import torch

from benchmarks.harness import NEAR_COPY_SPEED, Case, Peer, Workload, compiled, on_npu, shape_name

SHAPE = (32, 128, 56, 56)
REDUCED = (0, 2, 3)
EPSILON = 1e-5


def _stats_by_var_mean(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = torch.var_mean(x, REDUCED, correction=0)
    return mean, (variance + EPSILON).rsqrt()


def _stats_by_batch_norm(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
    return mean, (variance + EPSILON).rsqrt()


def _backward_formula(
    dy: torch.Tensor,
    x: torch.Tensor,
    mean: torch.Tensor,
    invstd: torch.Tensor,
    weight: torch.Tensor,
    sum_dy: torch.Tensor,
    sum_dy_xmu: torch.Tensor,
    count: torch.Tensor,
) -> torch.Tensor:
    """Folds the statistics into three numbers per channel: eager mode then needs two passes and one allocation."""
    total = count.sum()
    dy_scale = invstd * weight
    x_scale = -dy_scale * invstd.square() * sum_dy_xmu / total
    offset = -dy_scale * sum_dy / total - x_scale * mean
    # addcmul is vectorised only while at most one operand is broadcast along the innermost dimension.
    plane = offset[:, None, None].expand(x.shape[1:]).contiguous()
    return torch.addcmul(plane, x, x_scale[:, None, None]).addcmul_(dy, dy_scale[:, None, None])


def _stats() -> Workload:
    x = torch.randn(SHAPE) + 1
    return Workload(
        ours=partial(torch.batch_norm_stats, x.to("npu"), EPSILON),
        peers={
            Peer.EAGER: [partial(_stats_by_var_mean, x), partial(_stats_by_batch_norm, x)],
            Peer.COMPILED: [compiled(_stats_by_var_mean, x)],
        },
        traffic=x.nbytes,
    )


def _backward_elemt() -> Workload:
    x = torch.randn(SHAPE) + 1
    # Correlated with x and off centre, so that every term is large enough for the result check to see.
    dy = torch.randn(SHAPE) + x
    mean, invstd = _stats_by_var_mean(x)
    sums = dy.sum(REDUCED), (dy * (x - mean[:, None, None])).sum(REDUCED)
    count = torch.tensor([x.numel() // SHAPE[1]], dtype=torch.int32)
    inputs = (dy, x, mean, invstd, torch.randn(SHAPE[1]), *sums, count)
    return Workload(
        ours=partial(torch.batch_norm_backward_elemt, *on_npu(*inputs)),
        peers={
            Peer.EAGER: [partial(_backward_formula, *inputs)],
            Peer.COMPILED: [compiled(_backward_formula, *inputs)],
        },
        traffic=3 * x.nbytes,
    )


CASES = [
    Case(f"batch_norm_stats {shape_name(SHAPE)} fp32", _stats),
    Case(f"batch_norm_backward_elemt {shape_name(SHAPE)} fp32", _backward_elemt, NEAR_COPY_SPEED),
]
