"""Samples of the deprecated operators. Those that are composed of standard ones are in COMPOSITE_SAMPLES."""

import torch
from op_checks import normal, uniform

ONE_LAYER = True, 1, 0.0, True, False, False


def tensors(dtype, *shapes):
    return [normal(shape, dtype, std=0.5) for shape in shapes]


def of(*shapes, then=()):
    return lambda dtype: [(*tensors(dtype, *shapes), *then)]


def lstm(dtype):
    x, weight, bias, h, c = tensors(dtype, (3, 2, 5), (9, 16), 16, (1, 2, 4), (1, 2, 4))
    return [(x, weight, bias, torch.zeros(0).int(), h, c, *ONE_LAYER, False, True)]


def gru(dtype):
    return [(*tensors(dtype, (3, 2, 5), (1, 2, 4), (5, 12), (4, 12), 12, 12), torch.zeros(0).int(), *ONE_LAYER)]


def adam_state(dtype):
    return {"out": [*tensors(dtype, 37, 37), uniform(37, 0, 1, dtype)]}


def signs_dtype(dtype):
    return torch.float16 if dtype.itemsize == 2 else torch.float32


SAMPLES = {
    "npu::npu_lstm": lstm,
    "npu::npu_gru": gru,
    "npu::npu_softmax_cross_entropy_with_logits": lambda dtype: [(normal((3, 7), dtype), normal((3, 7)).softmax(1))],
    "npu::npu_sign_bits_pack": lambda dtype: [(normal(45, signs_dtype(dtype)), 2)],
    "npu::npu_sign_bits_unpack": lambda dtype: [(torch.randint(256, (5,)).byte(), 2, signs_dtype(dtype))],
    "npu::npu_apply_adam.out": lambda dtype: [
        (0.81, 0.98, 0.01, 0.9, 0.99, 1e-8, normal(37, dtype), None, True, adam_state(dtype))
    ],
    "npu::npu_bert_apply_adam.out": lambda dtype: [
        (0.01, 0.9, 0.99, 1e-8, normal(37, dtype), 1.0, 2.5, 0.1, adam_state(dtype))
    ],
}


def convolution(rank, transposed=False):
    weight = (3, 4) if transposed else (4, 3)
    geometry = [[1] * rank, [0] * rank, [1] * rank, [1] * rank] if transposed else [[1] * rank] * 3
    return of((2, 3, *(5, 6, 7)[:rank]), (*weight, *[2] * rank), 4, then=[*geometry, 1])


def attention(dtype):
    """With a mask, as two runs are compared."""
    operands = tensors(dtype, (6, 8), (10, 8), (10, 8), *[(8, 8)] * 3, (3, 5), (8, 8), *[8] * 4)
    return [(*operands, torch.randint(256, (16,)).byte(), 2, 4, 5, 3, 0.25, True)]


def with_out(name, samples):
    def out_samples(dtype):
        operator = getattr(torch.ops.npu, name.removeprefix("npu::"))
        return [(*args, {"out": torch.zeros_like(operator(*args))}) for args in samples(dtype)]

    return {name: samples, f"{name}.out": out_samples}


COMPOSITE_SAMPLES = {
    **with_out("npu::npu_broadcast", of((3, 1), then=[[2, 3, 4]])),
    **with_out("npu::npu_reshape", of((3, 4), then=[[2, 6]])),
    **with_out("npu::npu_transpose", of((2, 3, 4), then=[[2, 0, 1]])),
    **with_out("npu::npu_slice", of((5, 7), then=[[1, 2], [3, 4]])),
    **with_out("npu::npu_indexing", of((5, 9), then=[[1, 7], [4, 0], [1, -2]])),
    **with_out("npu::npu_sort_v2", of((3, 5))),
    **with_out("npu::npu_conv2d", convolution(2)),
    **with_out("npu::npu_conv3d", convolution(3)),
    "npu::npu_conv2d_backward": of(
        (2, 4, 5, 5), (2, 6, 4, 4), (6, 2, 2, 2), then=([1, 1], [0, 0], [1, 1], 2, [True] * 3)
    ),
    "npu::npu_convolution": convolution(2),
    "npu::npu_conv_transpose2d": convolution(2, transposed=True),
    "npu::npu_convolution_transpose": convolution(3, transposed=True),
    "npu::npu_confusion_transpose": of((2, 3, 4), then=[[1, 0, 2], [6, 4], True]),
    "npu::npu_pad": of((3, 4), then=[[1, 2, 0, 3]]),
    "npu::npu_dtype_cast": of((3, 4), then=[torch.float32]),
    "npu::_npu_dtype_cast": of((3, 4), then=[torch.float32]),
    "npu::one_": of((3, 4)),
    "npu::copy_memory_": of((3, 4), (3, 4)),
    "npu::npu_linear": of((3, 5), (4, 5), 4),
    "npu::npu_bmmV2": of((2, 3, 5), (2, 5, 4), then=[[]]),
    "npu::npu_layer_norm_eval": lambda dtype: [(normal((3, 5), dtype), [5], *tensors(dtype, 5, 5))],
    "npu::npu_max.dim": of((3, 5), then=[1]),
    "npu::npu_min.dim": of((3, 5), then=[0, True]),
    "npu::npu_one_hot": lambda dtype: [(torch.tensor([3, 0, 7]), -1, 5, 0.9, 0.025)],
    "npu::npu_mish": of((3, 5)),
    "npu::npu_silu": of((3, 5)),
    "npu::npu_silu_": of((3, 5)),
    "npu::_npu_dropout": of((3, 5), then=[0.0]),
    "npu::npu_dropout_do_mask": lambda dtype: [(normal((3, 5), dtype), torch.randint(256, (16,)).byte(), 0.25)],
    "npu::npu_dropout_with_add_softmax": of((2, 3, 4, 5), (2, 3, 4, 5), then=[0.5, 0.0, -1]),
    "npu::npu_multi_head_attention": attention,
}
