from functools import partial

import torch
from rule_cases import ones, pair

import torch_npu

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def rms(op=torch_npu.npu_rms_norm, x=HALF, gamma=None, width=8, epsilon=1e-6, rank=2):
    return op(ones(*[1] * (rank - 2), 2, 8, dtype=x), ones(width, dtype=gamma or x), epsilon)


gemma = partial(rms, torch_npu.npu_gemma_rms_norm)
added = partial(rms, lambda x, gamma, epsilon: torch_npu.npu_add_rms_norm(x, x, gamma, epsilon))
backward = partial(rms, lambda x, gamma, _: torch_npu.npu_rms_norm_backward(x, x, gamma, ones(2, 1, dtype=FLOAT)))


def layer(x1=HALF, x2=HALF, gamma=FLOAT, beta=None, rank=2):
    shape = [1] * (rank - 1) + [8]
    parameters = ones(8, dtype=gamma), ones(8, dtype=beta or gamma)
    return torch_npu.npu_add_layer_norm(ones(*shape, dtype=x1), ones(*shape, dtype=x2), *parameters)


CASES = [
    *(pair("norm-dtype", call, {"x": FLOAT}, {"x": DOUBLE}) for call in (rms, backward, gemma, added)),
    pair("norm-dtype", layer, {"x2": FLOAT}, {"x1": FLOAT, "x2": DOUBLE}),
    *(pair("rank", call, {"rank": 8}, {"rank": 9}) for call in (rms, gemma, added, layer)),
    *(pair("rms-norm-negative-epsilon", call, {"epsilon": 0.0}, {"epsilon": -1e-6}) for call in (rms, added)),
    pair("rms-norm-gamma-dtype", rms, {"x": BFLOAT, "gamma": FLOAT}, {"x": FLOAT, "gamma": BFLOAT}),
    pair("rms-norm-gamma-dtype", backward, {"gamma": FLOAT}, {"gamma": BFLOAT}),
    pair("rms-norm-shapes", rms, {"width": 8}, {"width": 1}),
    pair("gemma-rms-norm-gamma-dtype", gemma, {"gamma": HALF}, {"gamma": FLOAT}),
    pair("add-rms-norm-gamma-dtype", added, {"gamma": HALF}, {"gamma": FLOAT}),
    pair("add-rms-norm-shapes", added, {"width": 8}, {"width": 1}),
    pair("add-layer-norm-addend-dtypes", layer, {"x2": FLOAT}, {"x2": BFLOAT}),
    pair("add-layer-norm-gamma-dtype", partial(layer, gamma=HALF), {"x2": HALF}, {"x2": FLOAT}),
    pair("add-layer-norm-gamma-dtype", layer, {"beta": FLOAT}, {"beta": HALF}),
]
