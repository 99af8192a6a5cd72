"""The cost of the bridge: per call on a tiny tensor, and per byte on a large one."""

from functools import partial

import torch

from benchmarks.harness import Case, Peer, Target, Workload, compiled, on_npu, shape_name
from benchmarks.onnx_peer import onnx_operator

LARGE = (1024, 12288)

LOW_OVERHEAD = Target("≤ 1.6x the CPU's time", lambda timings: timings.ours <= 1.6 * timings.peers[Peer.EAGER])


def _add(shape: tuple[int, ...]) -> Workload:
    a, b = torch.randn(shape), torch.randn(shape)
    return Workload(
        # A lambda would add a Python frame to both sides and pull their ratio towards 1.
        ours=partial(torch.add, *on_npu(a, b)),
        peers={
            Peer.EAGER: [partial(torch.add, a, b)],
            Peer.COMPILED: [compiled(lambda a, b: a + b, a, b)],
            Peer.ONNX: [onnx_operator("Add", [a, b], shape)],
        },
        traffic=3 * a.nbytes if shape == LARGE else None,
    )


CASES = [
    Case("add 4 elements fp32", partial(_add, (4,)), LOW_OVERHEAD),
    Case(f"add {shape_name(LARGE)} fp32", partial(_add, LARGE)),
]
