"""Quantised products beside stock fp32 ones, and the quantisation that feeds them."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import AT_GPU_BANDWIDTH, Case, Peer, Workload, faster_than, on_npu, shape_name
from benchmarks.matmul import NEAR_READ_SPEED, SIZES

# k, n: the MLP of a 135-million-parameter model.
SMALL_WEIGHTS = [(576, 3072), (1536, 576)]
# Decoding meets each weight once a step, long after it has left the caches, so as many are timed as fill this.
MODEL_BYTES = 128 << 20
TOKENS = (4096, 4096)


def _integers(*shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _product(order: str) -> Workload:
    m, k, n = SIZES
    x, weight = _integers(m, k), _integers(k, n) if order == "N" else _integers(n, k).T
    scale, token_scale = torch.rand(n), torch.rand(m)
    ours = partial(torch_npu.npu_quant_matmul, pertoken_scale=token_scale.to("npu"), output_dtype=torch.bfloat16)
    return Workload(
        partial(ours, *on_npu(x, weight, scale)),
        {Peer.FLOAT: [partial(torch.mm, x * token_scale[:, None], weight * scale)]},
    )


def _decoding(rows: int, k: int, n: int, weight_only: bool) -> Workload:
    x, weight, scale = _integers(rows, k), _integers(n, k), torch.rand(n).bfloat16()
    copies = range(MODEL_BYTES // weight.nbytes)
    if weight_only:
        product = partial(torch_npu.npu_weight_quant_batchmatmul, x.to("npu", torch.bfloat16))
        scales = scale.to("npu")
    else:
        keywords = {"pertoken_scale": torch.ones(rows, device="npu"), "output_dtype": torch.bfloat16}
        product = partial(torch_npu.npu_quant_matmul, x.to("npu"), **keywords)
        scales = scale.to("npu", torch.float32)
    weights = [weight.to("npu").T for _ in copies]
    floats, float_weights = x.float(), [weight * scale.float()[:, None] for _ in copies]
    return Workload(
        lambda: [product(each, scales) for each in weights],
        {Peer.FLOAT: [lambda: [F.linear(floats, each) for each in float_weights]]},
        traffic=len(copies) * weight.nbytes,
        only_reads=True,
    )


def _dynamic_formula(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    largest = x.float().abs().amax(-1, keepdim=True)
    return (x * (torch.tensor(127.0) / largest)).round().to(torch.int8), largest.squeeze(-1) / 127


def _dynamic() -> Workload:
    x = torch.randn(TOKENS, dtype=torch.bfloat16)
    return Workload(
        partial(torch_npu.npu_dynamic_quant, x.to("npu")),
        {Peer.EAGER: [partial(_dynamic_formula, x)]},
        traffic=x.nbytes + x.numel(),
        tolerance=1e-6,
    )


CASES = [
    *(
        Case(f"quant_matmul {shape_name(SIZES)} N{order}", partial(_product, order), faster_than(Peer.FLOAT, 0.9))
        for order in "NT"
    ),
    *(
        Case(
            f"{'weight_' if weight_only else ''}quant_matmul {shape_name((rows, k, n))} NT, "
            f"{MODEL_BYTES // (k * n)} weights",
            partial(_decoding, rows, k, n, weight_only),
            None if weight_only else NEAR_READ_SPEED,
        )
        for weight_only, (k, n), rows in [
            *itertools.product([False], SMALL_WEIGHTS, [1, 4, 8]),
            *itertools.product([True], SMALL_WEIGHTS[:1], [1, 8]),
        ]
    ),
    Case(f"dynamic_quant {shape_name(TOKENS)} bf16", _dynamic, gpu_target=AT_GPU_BANDWIDTH),
]
