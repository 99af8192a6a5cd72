from functools import partial

import torch
from rule_cases import ones, pair

import torch_npu

HALF, BFLOAT, FLOAT, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64


def rms(op=torch_npu.npu_rms_norm, x=HALF, gamma=None, width=8, epsilon=1e-6):
    return op(ones(2, 8, dtype=x), ones(width, dtype=gamma or x), epsilon)


gemma = partial(rms, torch_npu.npu_gemma_rms_norm)
added = partial(rms, lambda x, gamma, epsilon: torch_npu.npu_add_rms_norm(x, x, gamma, epsilon))
backward = partial(rms, lambda x, gamma, _: torch_npu.npu_rms_norm_backward(x, x, gamma, ones(2, 1, dtype=FLOAT)))


def layer(x1=HALF, x2=HALF, gamma=FLOAT, beta=None):
    parameters = ones(8, dtype=gamma), ones(8, dtype=beta or gamma)
    return torch_npu.npu_add_layer_norm(ones(2, 8, dtype=x1), ones(2, 8, dtype=x2), *parameters)


CASES = [
    *(pair("norm-dtype", call, dict(x=FLOAT), dict(x=DOUBLE)) for call in (rms, backward, gemma, added)),
    pair("norm-dtype", layer, dict(x2=FLOAT), dict(x1=FLOAT, x2=DOUBLE)),
    *(pair("rms-norm-negative-epsilon", call, dict(epsilon=0.0), dict(epsilon=-1e-6)) for call in (rms, added)),
    pair("rms-norm-gamma-dtype", rms, dict(x=BFLOAT, gamma=FLOAT), dict(x=FLOAT, gamma=BFLOAT)),
    pair("rms-norm-gamma-dtype", backward, dict(gamma=FLOAT), dict(gamma=BFLOAT)),
    pair("rms-norm-shapes", rms, dict(width=8), dict(width=1)),
    pair("gemma-rms-norm-gamma-dtype", gemma, dict(gamma=HALF), dict(gamma=FLOAT)),
    pair("add-rms-norm-gamma-dtype", added, dict(gamma=HALF), dict(gamma=FLOAT)),
    pair("add-rms-norm-shapes", added, dict(width=8), dict(width=1)),
    pair("add-layer-norm-addend-dtypes", layer, dict(x2=FLOAT), dict(x2=BFLOAT)),
    pair("add-layer-norm-gamma-dtype", partial(layer, gamma=HALF), dict(x2=HALF), dict(x2=FLOAT)),
    pair("add-layer-norm-gamma-dtype", layer, dict(beta=FLOAT), dict(beta=HALF)),
]
