"""Samples of quantisation and of the quantised products."""

import torch
from op_checks import normal, uniform
from quant_cases import INT4, integers, pack, stored


def scales(shape, dtype=torch.float32):
    return uniform(shape, 0.01, 0.1, dtype)


def int_mm(_):
    return [(integers((m, 37)), integers((37, 19))) for m in (0, 3, 11)]


def quant_matmul(dtype):
    x, weight, narrow = integers((2, 5, 64)), integers((64, 24)), integers((64, 24), INT4)
    floating = {"output_dtype": torch.float32 if dtype == torch.float64 else dtype}
    bias = integers((2, 1, 24)).int()
    return [
        (x, weight, scales(24), {"pertoken_scale": scales(5), "bias": normal(24), **floating}),
        (x, stored(weight, by_columns=True), scales(1) / 64, {"offset": normal(24, std=9), "bias": bias}),
        (x[0], weight, scales(24), {"output_dtype": torch.int32}),
        (x[0], pack(narrow), scales((2, 24)), {"offset": normal(24), "pertoken_scale": scales((5, 1)), **floating}),
        (pack(x[0]), stored(narrow, INT4, by_columns=True), scales(24), floating),
        (x[:, :0], weight, scales(24), floating),
    ]


def weight_quant_batchmatmul(dtype):
    x, weight = normal((3, 72), dtype), integers((72, 24), INT4)
    return [
        (x, weight, scales(24, dtype), normal(24, dtype), None, None, normal(24)),
        (x, stored(weight, INT4, by_columns=True), scales((3, 24), dtype), None, None, None, None, 32),
        (x[:1], pack(weight), scales(1, dtype), None, uniform(24, 1, 9), normal(24, std=9)),
        (x[:0], weight, scales(24, dtype)),
    ]


def quantize(dtype):
    x = normal((3, 24), dtype)
    return [
        (x, scales(24), integers((24,)).int(), torch.quint8),
        (x, scales(3), None, torch.qint32, 0),
        (x, uniform(1, 2, 4, dtype), normal(1, dtype), INT4, -1, False),
    ]


def dynamic_quant(dtype):
    x = normal((2, 3, 24), dtype)
    return [
        (normal((3, 37), dtype),),
        (x, {"smooth_scales": normal((2, 24), dtype), "group_index": torch.tensor([2, 6]), "dst_type": INT4}),
        (x, {"quant_mode": "perchannel"}),
        (x, {"quant_mode": "pertensor"}),
        (x[:0],),
    ]


def anti_quant(dtype):
    return [
        (integers((3, 37)), scales(37), {"offset": normal(37), "dst_dtype": dtype}),
        (pack(integers((3, 24), INT4)), scales(1, dtype)),
    ]


def add_rms_norm_quant(dtype):
    x1, x2, gamma = normal((2, 19), dtype), normal((2, 19), dtype), normal(19, dtype)
    return [
        (x1, x2, gamma, scales(19), None),
        (x1, x2, gamma, uniform(1, 5, 9), normal(1), normal(19, dtype), normal(19), normal(19), {"div_mode": False}),
    ]


def add_rms_norm_dynamic_quant(dtype):
    x1, x2, gamma = normal((2, 24), dtype), normal((2, 24), dtype), normal(24, dtype)
    return [
        (x1, x2, gamma),
        (x1, x2, gamma, {"smooth_scale2": normal(24, dtype), "output_mask": [True, True], "y_dtype": INT4}),
    ]


def dequant_swiglu_quant(dtype):
    terms = {"weight_scale": scales((2, 22)), "activation_scale": uniform(4, 0.5, 1), "quant_scale": scales((2, 11))}
    return [
        (normal((2, 38), dtype), {"quant_mode": 1, "swiglu_mode": 1}),
        (integers((4, 22)).int(), {"group_index": torch.tensor([1, 2]), **terms}),
    ]


SAMPLES = {
    "_npu_aten::_int_mm": int_mm,
    "npu::npu_quant_matmul": quant_matmul,
    "npu::npu_weight_quant_batchmatmul": weight_quant_batchmatmul,
    "npu::npu_quantize": quantize,
    "npu::npu_dynamic_quant": dynamic_quant,
    "npu::npu_dynamic_quant_asymmetric": dynamic_quant,
    "npu::npu_anti_quant": anti_quant,
    "npu::npu_add_rms_norm_quant": add_rms_norm_quant,
    "npu::npu_add_rms_norm_dynamic_quant": add_rms_norm_dynamic_quant,
    "npu::npu_dequant_swiglu_quant": dequant_swiglu_quant,
    "npu::npu_trans_quant_param": lambda dtype: [(scales((2, 5), dtype),), (scales(1, dtype), normal(5, std=99), 1)],
    "npu::npu_convert_weight_to_int4pack": lambda _: [(integers((3, 16), INT4).int(),)],
}
