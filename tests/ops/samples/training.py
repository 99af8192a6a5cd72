"""Samples of the loss, the optimiser step and the sampling filter."""

import torch
from op_checks import normal, uniform

TARGET = torch.tensor([36, -100, 0])


def cross_entropy(dtype):
    return [
        (normal((3, 37), dtype), TARGET, None, "mean", -100, 0.0),
        (normal((3, 37), dtype), TARGET, uniform(37, 0.1, 1), "none", -100, 0.2),
        (normal((0, 37), dtype), TARGET[:0], None, "sum", -100, 0.0),
    ]


def cross_entropy_backward(dtype):
    return [
        (normal(3 if reduction == "none" else 1, dtype), x.log_softmax(1), target, weight, None, None, reduction, *rest)
        for x, target, weight, reduction, *rest in cross_entropy(dtype)
    ]


def adam_w(dtype):
    scalars = 0.81, 0.98, 0.01, 0.1, 0.9, 0.99, 1e-8
    return [
        (
            *scalars,
            normal(37, dtype),
            *options,
            {"out": [normal(37, dtype), normal(37, dtype), uniform(37, 0, 1, dtype)]},
        )
        for options in [(None, None, None), (uniform(37, 0, 1, dtype), True, True)]
    ]


def top_k_top_p(dtype):
    logits, p, k = normal((3, 70), dtype, std=2), torch.tensor([0.9, 0.3, 0.0], dtype=dtype), torch.tensor([70, 9, 2])
    return [(logits, p, k), (logits, p, None), (logits, None, k)]


SAMPLES = {
    "npu::npu_cross_entropy_loss": cross_entropy,
    "npu::npu_cross_entropy_loss_backward": cross_entropy_backward,
    "npu::npu_apply_adam_w.out": adam_w,
    "npu::npu_top_k_top_p": top_k_top_p,
}
