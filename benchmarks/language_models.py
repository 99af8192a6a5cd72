"""Tokens a second of the generation and fine-tuning examples, beside stock transformers on the CPU and llama.cpp."""

import argparse
import copy
import shutil
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import llama_cpp
from benchmarks.harness import DTYPE_NAMES
from examples import finetune, generate

PROMPT, NEW = 32, 64
BATCH, LENGTH = 4, 128

# Each runs once, and returns how many seconds that took.
Contenders = dict[str, Callable[[], float]]


def _seconds(call: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def _report(case: str, tokens: int, contenders: Contenders, rounds: int) -> None:
    """Interleaves the contenders in rotating order. The first round only warms them."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = deque(contenders)
    for _ in range(rounds + 1):
        for name in order:
            samples[name].append(contenders[name]())
        order.rotate()
    speeds = {name: tokens / statistics.median(seconds[1:]) for name, seconds in samples.items()}
    stock = max(speed for name, speed in speeds.items() if name.startswith("stock"))
    for name, speed in speeds.items():
        print(f"| {case} | {name} | {speed:.1f} | {speed / stock:.2f}x |", flush=True)


def _generate(engine: generate.Engine, prompts: torch.Tensor) -> None:
    requests = [generate.Request(tokens) for tokens in prompts.tolist()]
    deque(generate.generate(engine, requests, NEW, generate.Sampler()), maxlen=0)


def _generators(model: Any, prompts: torch.Tensor, files: dict[str, Path]) -> Contenders:
    contenders: Contenders = {}
    for quant in (None, "w8a8"):
        engine = generate.Engine(model, len(prompts), PROMPT + NEW, quant)
        contenders[f"npu {quant or 'bf16'}"] = partial(_seconds, _generate, engine, prompts)
    options = {"attention_mask": torch.ones_like(prompts), "min_new_tokens": NEW, "max_new_tokens": NEW}
    for dtype in (torch.float32, torch.bfloat16):
        stock = torch.inference_mode()(copy.deepcopy(model).to(dtype).generate)
        contenders[f"stock {DTYPE_NAMES[dtype]}"] = partial(_seconds, stock, prompts, do_sample=False, **options)
    for kind, path in files.items():
        contenders[f"llama.cpp {kind}"] = partial(llama_cpp.seconds_to_generate, path, len(prompts), PROMPT, NEW)
    return contenders


def _stock_bf16_slowdown() -> float:
    """Of a product of the backward pass. Without bf16 instructions, a whole step would take many minutes."""
    a, b = torch.randn(128, 512), torch.randn(512, 512)
    single, half = (
        min(_seconds(torch.mm, *operands) for _ in range(5)) for operands in ((a, b), (a.bfloat16(), b.bfloat16()))
    )
    return half / single


def _trainers(model: Any, rows: torch.Tensor, stock_dtypes: list[torch.dtype]) -> Contenders:
    def contender(device: str, dtype: torch.dtype) -> Callable[[], float]:
        trainer = finetune.Trainer(copy.deepcopy(model).to(device, dtype), lr=2e-4, fused=device == "npu")
        return partial(_seconds, trainer.step, rows)

    stock = {f"stock {DTYPE_NAMES[dtype]}": contender("cpu", dtype) for dtype in stock_dtypes}
    return {"npu bf16": contender("npu", torch.bfloat16), **stock}


def _time_generation(model: Any, prompts: torch.Tensor, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["F16", "Q8_0"] if shutil.which(llama_cpp.PROGRAM) else []
        files = {kind: Path(folder, f"{kind}.gguf") for kind in kinds}
        for kind, path in files.items():
            llama_cpp.write_gguf(model, path, GGMLQuantizationType[kind])
        for batch in (1, BATCH):
            _report(f"generation, batch {batch}", batch * NEW, _generators(model, prompts[:batch], files), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language_models", description=__doc__)
    parser.add_argument("--only", choices=["generation", "fine-tuning"])
    parser.add_argument("--quick", action="store_true", help="take one sample, not three")
    arguments = parser.parse_args()
    rounds = 1 if arguments.quick else 3
    # An explicit count also binds the autograd engine's npu thread.
    torch.set_num_threads(torch.get_num_threads())
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(generate.MODEL)
    model = AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype=torch.float32)
    rows = next(finetune.batches(tokenizer, finetune.language_reference(), BATCH, LENGTH, seed=0))
    stock_dtypes = [torch.float32, torch.bfloat16]
    if (slowdown := _stock_bf16_slowdown()) > 4:
        stock_dtypes.pop()
        print(f"Stock bf16 is left out of fine-tuning: its products take {slowdown:.0f} times as long as fp32's.")
    if not shutil.which(llama_cpp.PROGRAM):
        print(f"llama.cpp is left out: {llama_cpp.PROGRAM} is not on PATH.")

    print("\n| Case | Contender | Tokens a second | Against the better stock |\n| --- | --- | --: | --: |")
    if arguments.only != "fine-tuning":
        _time_generation(model, rows[:, :PROMPT], rounds)
    if arguments.only != "generation":
        for name, network in (("dense", model), ("MoE", finetune.small_moe(len(tokenizer)))):
            _report(f"fine-tuning, {name}", BATCH * LENGTH, _trainers(network, rows, stock_dtypes), rounds)


if __name__ == "__main__":
    main()
