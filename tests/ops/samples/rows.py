"""Samples of the rotary embeddings, activations and fused norms."""

import torch
from op_checks import normal

import torch_npu

POSITIONS = torch.tensor([[6, 0, 3], [1, 1, 5], [2, 4, 0]])


def normals(dtype, *shapes):
    return [normal(shape, dtype) for shape in shapes]


def rotary_mul(dtype):
    return [
        (*normals(dtype, (2, 3, 4, 38), (1, 3, 1, 38), (1, 3, 1, 38)), "half"),
        (*normals(dtype, (3, 4, 38), (4, 38), (38,)), "interleave"),
        (*normals(dtype, (0, 4, 6), (1, 4, 6), (1, 4, 6)), "half"),
    ]


def apply_rotary(dtype):
    tensors = normals(dtype, (3, 4, 40), (3, 2, 40), (3, 1, 36), (3, 1, 36))
    return [(*tensors, "TND", mode) for mode in ("half", "interleave", "quarter")]


def rotary_embedding(dtype):
    query, key, cache = normals(dtype, (3, 120), (3, 40), (7, 38))
    return [(POSITIONS[0], query, key, 40, cache, neox) for neox in (True, False)]


def mrope(dtype):
    tensors = normals(dtype, (3, 120), (3, 40), (7, 38))
    return [
        (POSITIONS[0], *tensors, 40),
        (POSITIONS, *tensors, 40, {"mrope_section": [4, 9, 6], "rotary_mode": "interleave"}),
        (POSITIONS, *tensors, 40, {"mrope_section": [9, 6, 4], "cache_mode": "interleave"}),
    ]


def swiglu(dtype):
    return [(normal((3, 74), dtype), -1), (normal((4, 3), dtype), 0), (normal((0, 2), dtype), 1)]


def swiglu_backward(dtype):
    return [(normal(x.tensor_split(2, dim)[0].shape, dtype), x, dim) for x, dim in swiglu(dtype)]


def clipped_swiglu(dtype):
    x = normal((5, 74), dtype, std=5)
    return [(x,), (x, {"group_index": torch.tensor([1, 2]), "limit": 2.0, "interleaved": False})]


def elementwise(count, *keywords):
    shapes = [(3, 38), (0, 2)]
    return lambda dtype: [(*normals(dtype, *[shape] * count), each) for shape in shapes for each in keywords or [{}]]


def norm(rows, vectors):
    return lambda dtype: [normals(dtype, *[shape] * rows, *[(37,)] * vectors) for shape in [(3, 4, 37), (0, 37)]]


def add_layer_norm_backward(dtype):
    samples = []
    for x1, x2, gamma, beta in norm(2, 2)(dtype):
        _, mean, rstd, _ = torch_npu.npu_add_layer_norm(x1, x2, gamma, beta)
        dy, dsum = normals(dtype, x1.shape, x1.shape)
        samples += [(dy, x1, x2, rstd, mean, gamma, dsum), (dy, x1, x2, rstd, mean, gamma, None)]
    return samples


FORMS = [{"approximate": "none"}, {"approximate": "tanh"}]
SAMPLES = {
    "atb::_npu_rotary_embedding": rotary_embedding,
    "npu::_npu_rotary_mul_input_grad": rotary_mul,
    "npu::fast_gelu": elementwise(1),
    "npu::npu_add_layer_norm": norm(2, 2),
    "npu::npu_add_layer_norm_backward": add_layer_norm_backward,
    "npu::npu_add_rms_norm": norm(2, 1),
    "npu::npu_apply_rotary_pos_emb": apply_rotary,
    "npu::npu_clipped_swiglu": clipped_swiglu,
    "npu::npu_fast_gelu": elementwise(1),
    "npu::npu_fast_gelu_backward": elementwise(2),
    "npu::npu_gelu": elementwise(1, *FORMS),
    "npu::npu_gelu_backward": elementwise(2, *FORMS),
    "npu::npu_gelu_mul": elementwise(1, *FORMS),
    "npu::npu_gemma_rms_norm": norm(1, 1),
    "npu::npu_interleave_rope": lambda dtype: [args[:3] for args in rotary_mul(dtype)],
    "npu::npu_mrope": mrope,
    "npu::npu_rotary_mul": rotary_mul,
    "npu::npu_rotary_mul_backward": lambda dtype: [(normal(args[0].shape, dtype), *args) for args in rotary_mul(dtype)],
    "npu::npu_swiglu": swiglu,
    "npu::npu_swiglu_backward": swiglu_backward,
}
