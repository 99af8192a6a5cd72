"""Samples of the operators that update and read caches."""

import torch
from op_checks import normal

SLOTS = torch.tensor([9, -1, 0, 4], dtype=torch.int32)
DENSE, FRACTAL = (3, 4, 2, 24), (3, 3, 4, 16)


def tensors(dtype, *shapes):
    return [normal(shape, dtype) for shape in shapes]


def store(dtype, cache):
    return (*tensors(dtype, (4, 2, 24), (4, 2, 24), cache, cache), SLOTS)


def scatter(dtype):
    compression = {
        "compress_lens": torch.tensor([[2, 3]]),
        "compress_seq_offsets": torch.tensor([1, -1]),
        "seq_lens": torch.tensor([5]),
    }
    return [
        store(dtype, FRACTAL),
        (*store(dtype, DENSE), {"cache_mode": "Norm"}),
        (*tensors(dtype, *[(1, 6, 2, 5)] * 2, *[(3, 4, 1, 5)] * 2), torch.tensor([[7, 1]]), compression),
    ]


def gather(dtype):
    tables, lengths = torch.tensor([[2, 0], [1, -1]]), torch.tensor([6, 2])
    return [
        (*tensors(dtype, cache, cache), tables, lengths, *tensors(dtype, (9, 2, 24), (9, 2, 24)))
        for cache in (DENSE, FRACTAL)
    ]


def update_nd(dtype):
    points = torch.tensor([[2, 3], [-1, 0], [0, 1]])
    return [
        (normal(DENSE, dtype), points, normal((3, 2, 24), dtype)),
        (normal((3, 4), dtype), points, normal(3, dtype)),
    ]


def update_along(dtype):
    return [(normal(DENSE, dtype), torch.tensor([20, 0]), normal((2, 4, 2, 3), dtype), -1)]


def latent(dtype):
    inputs = (*tensors(dtype, (2, 1, 2, 48), 32, (2, 1, 2, 16), (2, 1, 2, 16)), SLOTS)
    k_cache, ckv_cache = tensors(dtype, (3, 4, 1, 16), (3, 4, 1, 32))
    split = tensors(dtype, (2, 2, 2, 6), 6, (2, 1, 2, 4), (2, 1, 2, 4))
    return [
        (*inputs, k_cache, ckv_cache, {"cache_mode": "PA_NZ"}),
        (*inputs, k_cache, ckv_cache.to(torch.int8), {"cache_mode": "PA", "c_kv_scale": normal(32, std=30)}),
        (*split, SLOTS, *tensors(dtype, (2, 2, 10, 6), (2, 2, 10, 3)), {"v": normal((2, 2, 2, 3), dtype)}),
    ]


SAMPLES = {
    "atb::_npu_reshape_and_cache": lambda dtype: [store(dtype, DENSE), store(dtype, FRACTAL)],
    "atb::_npu_reshape_and_cache_siso": lambda dtype: [store(dtype, DENSE)[::2]],
    "npu::npu_scatter_pa_kv_cache": scatter,
    "npu::npu_scatter_pa_kv_cache_functional": scatter,
    "npu::npu_gather_pa_kv_cache": gather,
    "npu::npu_gather_pa_kv_cache_functional": gather,
    "npu::npu_scatter_nd_update": update_nd,
    "npu::npu_scatter_nd_update_": update_nd,
    "npu::scatter_update": update_along,
    "npu::scatter_update_": update_along,
}
SAMPLES |= {f"npu::npu_kv_rmsnorm_rope_cache{suffix}": latent for suffix in ("", "_v2", "_v2_functional")}
