"""The sweep's quick sample, and its own ability to notice a difference."""

import pytest
import sweep
import torch
from aten_compare import Call, Match, compare

import torch_npu


def test_the_quick_sample_matches_the_cpu(monkeypatch):
    # Whole modules are judged against the CPU's own rounding errors, so both sides use the same kernels everywhere.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if "avx2" in torch_npu._C._runnable_instruction_sets():
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        monkeypatch.setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2")
    records = list(sweep.run())
    assert sweep.unexplained(records) == []
    assert sum(record.get("calls", 0) for record in records) > 2000


def compare_with(on_npu, on_cpu=lambda x: x * 3, dtype=torch.float32):
    x = torch.randn(50).to("npu", dtype).requires_grad_()
    return compare(Call("", lambda x: (on_npu if x.is_npu else on_cpu)(x), (x,), {}), dtype)


@pytest.mark.parametrize(
    ("on_npu", "complaint"),
    [
        (lambda x: x * 3.001, "result 0"),
        (lambda x: x * 2 + x.detach(), "gradient 0"),
        (lambda x: (x * 3, x.data.zero_())[0], "argument 0"),
        (lambda x: (x * 3).half(), "dtype"),
        (lambda x: (x * 3).cpu(), "is on cpu"),
        (lambda x: x * 3 + 0 * torch.rand(()), "CPU's generator"),
    ],
)
def test_differences_are_noticed(on_npu, complaint):
    with pytest.raises(AssertionError, match=complaint):
        compare_with(on_npu)


def test_only_the_more_accurate_side_may_be_npu():
    def stepwise(x):
        return sum([x] * 300)

    def at_once(x):
        return x * 300

    assert compare_with(at_once, stepwise, torch.bfloat16) == Match.AS_ACCURATE
    with pytest.raises(AssertionError):
        compare_with(stepwise, at_once, torch.bfloat16)


def test_random_calls_must_repeat():
    assert compare_with(torch.rand_like, torch.rand_like) == Match.RANDOM
    draws = iter(range(2))
    with pytest.raises(AssertionError, match="same seed"):
        compare_with(lambda x: torch.rand_like(x) + next(draws), torch.rand_like)


def test_a_crash_costs_one_entry(tmp_path, monkeypatch):
    worker = tmp_path / "worker.py"
    worker.write_text("""
import json, os, sys
for name in "abc"[int(sys.argv[2]):]:
    print(json.dumps({"name": name}), flush=True)
    if name == "b":
        os._exit(11)
    print(json.dumps({"name": name, "outcome": "CLOSE"}), flush=True)
""")
    monkeypatch.setattr(sweep, "WORKER", worker)
    assert [record["outcome"] for record in sweep.run()] == ["CLOSE", "MISMATCH", "CLOSE"]
