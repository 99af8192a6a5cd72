"""hccl on npu beside plain Gloo on the CPU, in alternating order. Run it with torchrun."""

import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import seconds_per_call
from benchmarks.networks import resnet18

Call = Callable[[], object]


def _all_reduce(count: int, dtype: torch.dtype, device: str) -> Call:
    return partial(dist.all_reduce, torch.zeros(count, dtype=dtype, device=device))


def _ddp_step(network: torch.nn.Module, inputs: torch.Tensor, device: str) -> Call:
    parallel = DistributedDataParallel(copy.deepcopy(network).to(device))
    optimizer = torch.optim.SGD(parallel.parameters(), lr=1e-4, momentum=0.9)
    inputs, labels = inputs.to(device), torch.arange(len(inputs), device=device)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(parallel(inputs), labels).backward()
        optimizer.step()

    return step


def _seconds(call: Call, count: int) -> float:
    dist.all_reduce(torch.zeros(1))
    return seconds_per_call(call, count)


def main() -> None:
    torch.accelerator.set_device_index(dist.get_node_local_rank())
    dist.init_process_group("cpu:gloo,npu:hccl")
    perceptron = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    # With the calls in a sample and the rounds, which are fixed because all ranks must agree on them.
    cases: dict[str, tuple[Callable[[str], Call], int, int]] = {
        "all_reduce 64 MiB fp32": (partial(_all_reduce, 2**24, torch.float32), 1, 41),
        "all_reduce 64 MiB bf16": (partial(_all_reduce, 2**25, torch.bfloat16), 1, 21),
        "all_reduce 4 elements": (partial(_all_reduce, 4, torch.float32), 20, 21),
        "DDP step, 8 linear layers of 1024, batch 64": (partial(_ddp_step, perceptron, torch.randn(64, 1024)), 1, 21),
        "DDP step, ResNet-18 4x3x224x224": (partial(_ddp_step, resnet18(), torch.randn(4, 3, 224, 224)), 1, 9),
    }
    say = partial(print, flush=True) if dist.get_rank() == 0 else len
    say(f"{dist.get_world_size()} ranks\n\n| Case | hccl | Gloo's time over ours |\n|---|--:|--:|")
    for name, (build, count, rounds) in cases.items():
        calls = {device: build(device) for device in ("npu", "cpu")}
        # The first two rounds warm up: DDP rebuilds its buckets in the second.
        orders = [sorted(calls, reverse=bool(turn % 2)) for turn in range(rounds + 2)]
        pairs = [{device: _seconds(calls[device], count) for device in order} for order in orders][2:]
        ours = statistics.median(pair["npu"] for pair in pairs)
        say(f"| {name} | {ours * 1e3:.3g} ms | {statistics.median(pair['cpu'] / pair['npu'] for pair in pairs):.2f}x |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
