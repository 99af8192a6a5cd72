"""Samples of the cache, loss, optimiser and sampling operators."""

import torch
from op_checks import normal

SLOTS = torch.tensor([9, -1, 0, 4], dtype=torch.int32)
DENSE, FRACTAL = (3, 4, 2, 24), (3, 3, 4, 16)


def stores(dtype, cache):
    return (*(normal(shape, dtype) for shape in [(4, 2, 24)] * 2 + [cache] * 2), SLOTS)


SAMPLES = {
    "atb::_npu_reshape_and_cache": lambda dtype: [stores(dtype, DENSE), stores(dtype, FRACTAL)],
    "atb::_npu_reshape_and_cache_siso": lambda dtype: [stores(dtype, DENSE)[::2]],
}
