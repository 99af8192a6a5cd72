import torch
from rule_cases import ones, pair, zeros

import torch_npu


def loss(rows=2, classes=2, dtype=torch.float16, target=torch.int64, weight=torch.float32, **settings):
    logits, weights = zeros(rows, classes, dtype=dtype), ones(classes, dtype=weight)
    return torch_npu.npu_cross_entropy_loss(logits, ones(rows, dtype=target), weights, **settings)


CASES = [
    pair("cross-entropy-dtype", loss, {"dtype": torch.float32}, {"dtype": torch.float64}),
    pair("cross-entropy-dtype", loss, {"target": torch.int64}, {"target": torch.int32}),
    pair("cross-entropy-dtype", loss, {"weight": torch.float32}, {"weight": torch.float16}),
    pair("cross-entropy-rows", loss, {"rows": 200000}, {"rows": 200001}),
    pair("cross-entropy-rows", loss, {"rows": 1}, {"rows": 0}),
    pair("cross-entropy-shapes", loss, {"classes": 2}, {"classes": 1}),
    pair("cross-entropy-settings", loss, {"reduction": "none"}, {"reduction": "batchmean"}),
    pair("cross-entropy-settings", loss, {"label_smoothing": 1.0}, {"label_smoothing": 1.01}),
]
