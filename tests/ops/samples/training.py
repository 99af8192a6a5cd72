"""Samples of the loss, the optimiser step, the sampling filter, the masked softmax and two products."""

import torch
from op_checks import accumulation_type, normal, uniform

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


def masked_softmax(dtype):
    x, mask = normal((2, 3, 37), dtype), torch.rand(3, 37) < 0.3
    return [(x, mask, 0.5, False), (x, mask, 1, True), (x[:0], mask, 1, False)]


def masked_softmax_backward(dtype):
    return [(normal(x.shape, dtype), x.softmax(-1), *rest) for x, *rest in masked_softmax(dtype)]


def whole_numbers(dtype, *shapes):
    """Their products and sums are exact in every order."""
    return [torch.randint(-2, 3, shape).to(dtype) for shape in shapes]


def matmul_add(dtype):
    return [(*whole_numbers(dtype, (19, 11), (19, 13)), *whole_numbers(accumulation_type(dtype), (11, 13)))]


def transpose_batchmatmul(dtype):
    x, weight, bias = whole_numbers(dtype, (11, 2, 19), (2, 19, 6), (6,))
    settings = [{}, {"batch_split_factor": 3}, {"bias": bias, "scale": uniform(12, 0, 9)}]
    return [(x, weight, {"perm_x1": [1, 0, 2], **each}) for each in settings]


SAMPLES = {
    "npu::npu_scaled_masked_softmax": masked_softmax,
    "npu::npu_scaled_masked_softmax_backward": masked_softmax_backward,
    "atb::_npu_matmul_add_fp32": matmul_add,
    "npu::npu_transpose_batchmatmul": transpose_batchmatmul,
    "npu::npu_cross_entropy_loss": cross_entropy,
    "npu::npu_cross_entropy_loss_backward": cross_entropy_backward,
    "npu::npu_apply_adam_w.out": adam_w,
    "npu::npu_top_k_top_p": top_k_top_p,
}
