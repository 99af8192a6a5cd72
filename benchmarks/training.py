"""Whole training steps: forward, loss, backward and the optimizer."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import Call, Case, Peer, Target, Workload, faster_than
from benchmarks.networks import Llama, resnet18

AHEAD_OF_BOTH = Target("≥ 1x the better", lambda timings: timings.ours <= min(timings.peers.values()))
NEAR_NATIVE = Target("≤ 1.05x stock CUDA's time", lambda timings: timings.ours <= 1.05 * timings.peers[Peer.EAGER])


def step(
    network: torch.nn.Module,
    make_optimizer: Callable[..., torch.optim.Optimizer],
    inputs: torch.Tensor,
    labels: torch.Tensor,
    device: str,
    dtype: torch.dtype = torch.float32,
) -> Call:
    network = copy.deepcopy(network).to(device, dtype)
    optimizer = make_optimizer(network.parameters())
    inputs, labels = inputs.to(device), labels.to(device)

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(network(inputs).float(), labels)
        loss.backward()
        optimizer.step()
        return loss

    return run


def _llama(length: int = 128, with_float: bool = True, **sizes: int) -> Workload:
    tokens = torch.randint(Llama.VOCABULARY, (4, length + 1))
    on = partial(step, Llama(**sizes), partial(torch.optim.AdamW, lr=1e-5), tokens[:, :-1], tokens[:, 1:].flatten())
    peers = {Peer.EAGER: [on("cpu", torch.bfloat16)]} | ({Peer.FLOAT: [on("cpu")]} if with_float else {})
    return Workload(on("npu", torch.bfloat16), peers, tolerance=2e-3)


def _resnet() -> Workload:
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    on = partial(step, resnet18(), partial(torch.optim.SGD, lr=1e-4, momentum=0.9), images, labels)
    return Workload(on("npu"), {Peer.EAGER: [on("cpu")]})


CASES = [
    Case("Llama training step 4x128 bf16", _llama, AHEAD_OF_BOTH, uses_autograd=True),
    Case("ResNet-18 training step 16x3x224x224 fp32", _resnet, faster_than(Peer.EAGER, 1.25), uses_autograd=True),
]

# The smaller step leaves a GPU waiting for the host, and so measures the bridge alone.
GPU_CASES = [
    Case(
        "Llama training step 4x2048 bf16, 386 million parameters",
        partial(_llama, 2048, with_float=False, layers=8, width=2048, hidden=5632),
        uses_autograd=True,
        gpu_target=NEAR_NATIVE,
    )
]
