"""Matrix products of half types. Stock PyTorch takes seconds for one, so the peer is its fp32 product."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import torch_npu
from benchmarks.harness import (
    DTYPE_NAMES,
    HALF_TYPES,
    NEAR_FLOAT_SPEED,
    Case,
    Peer,
    Target,
    Workload,
    beside_float,
    shape_name,
)

SIZES = (256, 1024, 2048)  # m, k, n
BATCHED_SIZES = (32, 256, 64, 256)
WEIGHTS = (32768, 4096)  # 256 MiB

NEAR_READ_SPEED = Target("≥ 75% of read", lambda timings: (timings.share_of_copy or 0.0) >= 0.75)


def _matrix(shape: tuple[int, ...], order: str, dtype: torch.dtype) -> torch.Tensor:
    """`order` is BLAS's N for stored by rows, or T for by columns."""
    matrix = torch.randn(shape, dtype=dtype)
    return matrix if order == "N" else matrix.mT.contiguous().mT


def _product(sizes: tuple[int, ...], orders: str, dtype: torch.dtype) -> Workload:
    *batch, m, k, n = sizes
    return beside_float(
        torch.matmul, _matrix((*batch, m, k), orders[0], dtype), _matrix((*batch, k, n), orders[1], dtype)
    )


def _decoding(rows: int, order: str, blocked: bool) -> Workload:
    x, weight = torch.randn(rows, WEIGHTS[1], dtype=torch.bfloat16), torch.randn(WEIGHTS, dtype=torch.bfloat16)
    stored = (weight if order == "T" else weight.T.contiguous()).to("npu")
    if blocked:
        stored = torch_npu.empty_with_format(stored.shape, dtype=x.dtype, device="npu", acl_format=29).copy_(stored)
    return Workload(
        partial(torch.mm, x.to("npu"), stored.T if order == "T" else stored),
        # PyTorch is credited with the order that suits it.
        {Peer.EAGER: [partial(F.linear, x, weight)]},
        traffic=weight.nbytes,
        only_reads=True,
    )


CASES = [
    *(
        Case(
            f"mm {shape_name(SIZES)} {a}{b} {DTYPE_NAMES[dtype]}",
            partial(_product, SIZES, a + b, dtype),
            NEAR_FLOAT_SPEED,
        )
        for dtype, a, b in itertools.product(HALF_TYPES, "NT", "NT")
    ),
    Case(
        f"bmm {shape_name(BATCHED_SIZES)} NT bf16",
        partial(_product, BATCHED_SIZES, "NT", torch.bfloat16),
        NEAR_FLOAT_SPEED,
    ),
    *(
        Case(
            f"mm {shape_name((rows, *reversed(WEIGHTS)))} N{order}{' FRACTAL_NZ' if blocked else ''} bf16",
            partial(_decoding, rows, order, blocked),
            NEAR_READ_SPEED if rows == 1 else None,
        )
        for rows, blocked, order in [*itertools.product([1], [False, True], "TN"), (4, False, "T"), (8, False, "T")]
    ),
]
