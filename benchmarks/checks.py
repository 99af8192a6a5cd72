"""The cost of the default checks: the same calls with them and without, in alternating order."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import torch_npu
from benchmarks import training
from benchmarks.harness import Call, seconds_per_call

SECONDS = 40.0  # of each case, or for a short call a tenth of that
SAMPLE_SECONDS = 0.002


def _decoding() -> Call:
    query, key, value = (torch.randn(1, 8, length, 64).bfloat16().to("npu") for length in (1, 256, 256))
    return partial(
        torch_npu.npu_fused_infer_attention_score, query, key, value, num_heads=8, input_layout="BNSD", scale=0.125
    )


def _quant_matmul() -> Call:
    x, weight = (torch.ones(rows, 512, dtype=torch.int8).to("npu") for rows in (1, 512))
    return partial(torch_npu.npu_quant_matmul, x, weight, torch.ones(512).to("npu"), output_dtype=torch.bfloat16)


def _small_step() -> Call:
    network = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    return training.step(network, torch.optim.Adam, torch.randn(64, 784), torch.randint(10, (64,)), "npu")


CASES: dict[str, Callable[[], Call]] = {
    "add 4 elements": lambda: partial(torch.add, *torch.ones(2, 4).to("npu")),
    "npu_quant_matmul 1x512x512": _quant_matmul,
    "npu_fused_infer_attention_score, 8 heads on 256 keys": _decoding,
    "Two-layer MLP training step 64x784": _small_step,
    **{case.name: partial(lambda case: case.build().ours, case) for case in training.CASES},
}


def _seconds(call: Call, mode: str, count: int) -> float:
    with torch_npu.check.mode(mode):
        return seconds_per_call(call, count)


def main() -> None:
    torch.set_num_threads(torch.get_num_threads())  # which binds the autograd engine's npu thread too
    print("| Case | Off | With checks | Standard error |\n|---|--:|--:|--:|")
    for name, build in CASES.items():
        call = build()
        estimate = min(_seconds(call, "warn", 1) for _ in range(3))
        count = max(1, round(SAMPLE_SECONDS / estimate))
        pairs: list[dict[str, float]] = []
        deadline = time.perf_counter() + (SECONDS if estimate > 0.1 else SECONDS / 10)
        while time.perf_counter() < deadline or len(pairs) < 10:
            order = ("warn", "off") if len(pairs) % 2 else ("off", "warn")
            pairs.append({mode: _seconds(call, mode, count) for mode in order})
        costs = [pair["warn"] / pair["off"] - 1 for pair in pairs]
        low, middle, high = statistics.quantiles(costs)
        error = 0.93 * (high - low) / len(costs) ** 0.5  # of a median, from the spread of the quartiles
        off = statistics.median(pair["off"] for pair in pairs)
        print(f"| {name} | {off * 1e6:,.1f} µs | {middle:+.1%} | {error:.1%} |", flush=True)


if __name__ == "__main__":
    main()
