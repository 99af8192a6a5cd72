"""Log-sigmoid on a convolutional feature map."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import NEAR_COPY_SPEED, Case, Peer, Workload, compiled, on_npu, shape_name

SHAPE = (32, 128, 56, 56)


def _forward() -> Workload:
    x = 4 * torch.randn(SHAPE)
    return Workload(
        ours=partial(F.logsigmoid, *on_npu(x)),
        peers={Peer.EAGER: [partial(F.logsigmoid, x)], Peer.COMPILED: [compiled(lambda x: F.logsigmoid(x), x)]},
        traffic=2 * x.nbytes,
    )


def _backward() -> Workload:
    backward = torch.ops.aten.log_sigmoid_backward.default
    dy, x = torch.randn(SHAPE), 4 * torch.randn(SHAPE)
    # The CPU kernel reads exponentials that its forward pass saved. On npu that buffer is empty.
    _, buffer = torch.ops.aten.log_sigmoid_forward(x)
    return Workload(
        ours=partial(backward, *on_npu(dy, x, torch.empty(0))),
        peers={
            Peer.EAGER: [partial(backward, dy, x, buffer)],
            Peer.COMPILED: [
                compiled(lambda dy, x, buffer: backward(dy, x, buffer), dy, x, buffer),
                compiled(lambda dy, x: dy * torch.sigmoid(-x), dy, x),
            ],
        },
        traffic=3 * x.nbytes,
    )


CASES = [
    Case(f"log_sigmoid forward {shape_name(SHAPE)} fp32", _forward),
    Case(f"log_sigmoid backward {shape_name(SHAPE)} fp32", _backward, NEAR_COPY_SPEED),
]
