import torch
from rule_cases import ones, pair, zeros

import torch_npu


def loss(rows=2, classes=2, dtype=torch.float16, target=torch.int64, weight=torch.float32, **settings):
    logits, weights = zeros(rows, classes, dtype=dtype), ones(classes, dtype=weight)
    return torch_npu.npu_cross_entropy_loss(logits, ones(rows, dtype=target), weights, **settings)


CASES = [
    pair("cross-entropy-dtype", loss, dict(dtype=torch.float32), dict(dtype=torch.float64)),
    pair("cross-entropy-dtype", loss, dict(target=torch.int64), dict(target=torch.int32)),
    pair("cross-entropy-dtype", loss, dict(weight=torch.float32), dict(weight=torch.float16)),
    pair("cross-entropy-rows", loss, dict(rows=200000), dict(rows=200001)),
    pair("cross-entropy-rows", loss, dict(rows=1), dict(rows=0)),
    pair("cross-entropy-shapes", loss, dict(classes=2), dict(classes=1)),
    pair("cross-entropy-settings", loss, dict(reduction="none"), dict(reduction="batchmean")),
    pair("cross-entropy-settings", loss, dict(label_smoothing=1.0), dict(label_smoothing=1.01)),
]
