"""Runs PyTorch's dense samples on the meta engine, and compares shapes and dtypes with the CPU's, of gradients too.

Samples in which the engine reports an assumption only have to run.
"""

import argparse
import copy
import os
import re
import warnings

os.environ |= {"TORCH_NPU_ENGINE": "meta", "TORCH_NPU_CHECK": "off"}

import aten_cases
import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu

aten_cases.DEVICE = "cpu"  # the samples need values


def signatures(call, device):
    def place(leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if isinstance(leaf, torch.nn.Module):
            return copy.deepcopy(leaf).to(device)
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    def tensors(tree):
        return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    args, kwargs = tree_map(place, (call.args, call.kwargs))
    with torch.set_grad_enabled(call.gradients):
        outputs = call.function(*args, **kwargs)
    results = tensors(outputs)
    ends = [end.abs().sum() for end in tensors(call.to_loss(outputs)) if end.requires_grad]
    if call.gradients and ends and (sources := [each for each in tensors((args, kwargs)) if each.requires_grad]):
        results += tensors(torch.autograd.grad(ends, sources, allow_unused=True))
    return [(tuple(result.shape), result.dtype) for result in results]


def first_problem(calls):
    for call in calls:
        try:
            expected = signatures(call, "cpu")
        except Exception:
            continue
        torch_npu.check.clear()
        try:
            actual = signatures(call, "npu")
        except Exception as error:
            return f"{call.label}: {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        if actual != expected and not torch_npu.check.findings():
            return f"{call.label}: expected {expected}, but got {actual}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    parser.add_argument("--samples", type=int, default=6, help="of each entry")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, total, matching = getattr(torch, options.dtype), 0, 0
    for entry in aten_cases.entries():
        if "sparse" not in entry.suite + entry.name and entry.supports(dtype) and re.search(options.only, entry.name):
            torch.manual_seed(0)
            problem = first_problem(list(entry.calls(dtype, options.samples)))
            total, matching = total + 1, matching + (problem is None)
            if problem:
                print(f"{entry.suite} {entry.name}, {problem}", flush=True)
    print(f"{matching} of {total} entries match.")


if __name__ == "__main__":
    main()
