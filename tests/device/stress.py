"""Eight threads on two devices, with varying shapes. At full size: `python tests/device/stress.py 100000`.

Every value is a small integer, so each result is checked exactly.
"""

import json
import os
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torch_npu

THREADS = 8
ROUNDS = 5
LONGEST = 1 << 21


def arithmetic(x, value, ones):
    return (x * 3 + ones[: len(x)]).sum(dtype=torch.int64).item() == (3 * value + 1) * len(x)


def growing_output(x, value, ones):
    return torch.add(x, x, out=x.new_empty(0))[-1].item() == 2 * value


def gradient(x, value, ones):
    leaf = x.detach().requires_grad_()
    leaf.square().sum().backward()
    return leaf.grad.eq(2 * value).all().item()


def copies(x, value, ones):
    other = x.to(f"npu:{1 - x.device.index}")
    host = other.to("cpu", non_blocking=True)
    torch.npu.current_stream(other.device).record_event().synchronize()
    return host.is_pinned() and host.eq(value).all().item()


def samples(x, value, ones):
    first, second = (torch.Generator(x.device).manual_seed(value) for _ in range(2))
    return torch.equal(x[:99].clone().uniform_(generator=first), x[:99].clone().uniform_(generator=second))


def private_format(x, value, ones):
    blocked = torch_npu.npu_format_cast(x[:999].repeat(3, 1), torch_npu.Format.FRACTAL_NZ)
    blocked[1] += 1
    return blocked.sum(0).eq(3 * value + 1).all().item()


def refusal(x, value, ones):
    try:
        torch.cat([x, x[None]])
    except RuntimeError:
        return True
    return False


CHECKS = [arithmetic, growing_output, gradient, copies, samples, private_format, refusal]


def work(seed, iterations, shared_ones):
    """Returns the number of wrong results. Tensors live for a random time, and are checked again as they die."""
    rng, wrong = random.Random(seed), 0
    index = seed % 2
    live = [(shared_ones[index][:1], 1)] * 32
    with torch.npu.stream(torch.npu.Stream(index)):
        for _ in range(iterations):
            value, length = rng.randrange(100), int(LONGEST ** rng.random())
            x = torch.full((length,), float(value), device="npu")
            wrong += not rng.choice(CHECKS)(x, value, shared_ones[index])
            slot = rng.randrange(len(live))
            old, old_value = live[slot]
            wrong += not old.eq(old_value).all().item()
            live[slot] = x, value
    return wrong


def resident_mib():
    torch.npu.empty_cache()
    torch.npu.host_empty_cache()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main(iterations):
    os.environ["TORCH_NPU_DEVICE_COUNT"] = "2"
    torch.npu.config.allow_internal_format = True
    ones = [torch.ones(LONGEST, device=f"npu:{index}") for index in range(2)]
    for index in range(2):
        torch.npu.synchronize(index)
    baseline = sum(map(torch.npu.memory_allocated, range(2)))
    wrong, resident = 0, []
    with ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, ROUNDS * THREADS, THREADS):
            seeds = range(first, first + THREADS)
            wrong += sum(pool.map(lambda seed: work(seed, iterations // ROUNDS, ones), seeds))
            resident.append(round(resident_mib(), 1))
    peaks = [(torch.npu.max_memory_allocated(index), torch.npu.max_memory_reserved(index)) for index in range(2)]
    return {
        "wrong": wrong,
        "leaked_bytes": sum(map(torch.npu.memory_allocated, range(2))) - baseline,
        "resident_mib_after_each_round": resident,
        "peak_allocated_mib": [allocated >> 20 for allocated, _ in peaks],
        "reserved_over_allocated": round(max(reserved / allocated for allocated, reserved in peaks), 3),
    }


if __name__ == "__main__":
    print(json.dumps(main(iterations=int(sys.argv[1]))))
