import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import peaks
import pytest
import torch

import torch_npu

GIB = 2**30


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_memory_is_counted_and_not_used():
    before, resident = torch.npu.memory_allocated(), resident_bytes()
    a = torch.ones(4 * GIB, device="npu")
    b = a * 2 + a
    assert torch.npu.memory_allocated() - before == 32 * GIB
    assert torch.npu.max_memory_allocated() - before >= 48 * GIB
    assert torch.npu.memory_reserved() >= 48 * GIB
    assert a.data_ptr() not in (0, b.data_ptr())
    assert resident_bytes() - resident < GIB // 4
    del a, b
    torch.npu.empty_cache()
    assert torch.npu.memory_allocated() == before
    assert torch.npu.memory_reserved() < GIB


def test_memory_runs_out_at_the_capacity():
    free = torch.npu.get_device_properties(0).total_memory - torch.npu.memory_allocated()
    half = torch.empty(free // 2 + 1024, dtype=torch.int8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        half.clone()
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.neg(half, out=half.new_empty(0))
    assert half[4096:].clone().shape == (half.numel() - 4096,)
    assert half.to("npu:1").device.index == 1


def test_growing_outputs_and_storages_are_counted():
    x, out = torch.ones(GIB, device="npu"), torch.empty(0, device="npu")
    before = torch.npu.memory_allocated()
    torch.exp(x, out=out)
    assert (out.shape, torch.npu.memory_allocated() - before) == (x.shape, 4 * GIB)
    out.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="its storage has 0"):
        out.exp()
    out.untyped_storage().resize_(4 * GIB)
    assert torch.npu.memory_allocated() - before == 4 * GIB


def test_a_private_format_counts_its_padding():
    torch.npu.config.allow_internal_format = True
    x = torch.ones(4096, 17, 17, dtype=torch.half, device="npu")
    before = torch.npu.memory_allocated()
    blocked = torch_npu.npu_format_cast(x, 29).mul_(2)
    assert torch.npu.memory_allocated() - before == 4096 * 32 * 32 * 2
    assert (x @ blocked).shape == x.shape


def test_the_values_of_many_small_integer_tensors_are_not_all_kept():
    resident, weight = resident_bytes(), torch.ones(2**20, dtype=torch.int8)
    weights = [weight.npu() for _ in range(600)]
    assert resident_bytes() - resident < 300 * 2**20
    assert torch.tensor([3, 4]).npu().tolist() == [3, 4]
    assert len(weights) == 600


def test_peaks_are_those_of_the_cpu_engine():
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = os.environ | {"TORCH_NPU_ENGINE": "cpu", "PYTHONPATH": path}
    real = json.loads(subprocess.check_output([sys.executable, peaks.__file__], env=settings, timeout=300))
    for name, figures in peaks.measure().items():
        assert figures == pytest.approx(real[name], rel=0.02), name
