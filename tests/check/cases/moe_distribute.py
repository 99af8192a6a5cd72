import torch
from rule_cases import pair, zeros

import torch_npu

HALF, FLOAT, INT = torch.float16, torch.float32, torch.int32


def dispatch(tokens=2, width=32, k=2, experts=32, dtype=HALF, version="_v2", **settings):
    x, ids = zeros(tokens, width, dtype=dtype), zeros(tokens, k, dtype=INT)
    return getattr(torch_npu, f"npu_moe_distribute_dispatch{version}")(x, ids, "ep", 16, 0, experts, **settings)


def combine(dtype):
    ids, opaque, weights = zeros(2, 2, dtype=INT), zeros(32, dtype=INT), zeros(2, 2, dtype=FLOAT)
    return torch_npu.npu_moe_distribute_combine_v2(
        zeros(64, 32, dtype=dtype), ids, opaque, opaque, weights, "ep", 16, 0, 32
    )


def limit(rule, within, beyond, version="_v2", **common):
    """There is no process group here, so a call within the limit stops once it is checked."""
    common["version"] = version
    return pair(rule, dispatch, common | within, common | beyond, stop_at=f"npu::npu_moe_distribute_dispatch{version}")


CASES = [
    limit("moe-distribute-dtype", {"dtype": HALF}, {"dtype": FLOAT}),
    pair(
        "moe-distribute-dtype", combine, {"dtype": HALF}, {"dtype": FLOAT}, stop_at="npu::npu_moe_distribute_combine_v2"
    ),
    limit("moe-dispatch-tokens", {"tokens": 256}, {"tokens": 257}, comm_alg="fullmesh"),
    limit("moe-dispatch-tokens", {"tokens": 512}, {"tokens": 513}),
    limit("moe-dispatch-tokens", {"tokens": 1}, {"tokens": 0}, version=""),
    limit("moe-dispatch-tokens", {"tokens": 256}, {"tokens": 257}, version=""),
    limit("moe-dispatch-width", {"width": 64}, {"width": 48}, version=""),
    limit("moe-dispatch-width", {"width": 7168}, {"width": 7200}, comm_alg="fullmesh"),
    limit("moe-dispatch-top-k", {"k": 16}, {"k": 17}),
    limit("moe-dispatch-experts", {"experts": 1024}, {"experts": 1040}),
    limit("moe-dispatch-constant-experts", {"copy_expert_num": 1}, {"const_expert_num": 1}),
    limit("moe-dispatch-shared-ranks", {}, {"shared_expert_rank_num": 8}),
]
