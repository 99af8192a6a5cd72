import gc
import os
import pickle
import random
import sys

import pytest
import torch
from torch.cuda import _memory_viz

from torch_npu import _C
from torch_npu.npu import memory

MIB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


def segments():
    return [segment for segment in torch.npu.memory_snapshot() if segment["device"] == 1]


@pytest.fixture(autouse=True)
def _second_device():
    gc.collect()
    torch.npu.set_device(1)
    torch.npu.empty_cache()
    yield
    memory._record_memory_history(None)
    memory._set_allocator_settings("per_process_memory_fraction:1")


@pytest.mark.cpu_engine("the arenas")
def test_snapshots_tile_their_segments_and_agree_with_the_statistics():
    rng, live = random.Random(0), [None] * 12
    for step in range(120):
        live[rng.randrange(12)] = block(int(2 ** rng.uniform(0, 24)))
        if step % 7 == 0:
            torch.npu.empty_cache()
        found, stats, active = segments(), torch.npu.memory_stats(), set()
        assert len(found) == stats["segment.all.current"]
        assert sum(segment["total_size"] for segment in found) == stats["reserved_bytes.all.current"]
        assert sum(segment["allocated_size"] for segment in found) == stats["allocated_bytes.all.current"]
        for segment in found:
            end = segment["address"]
            for part in segment["blocks"]:
                assert part["address"] == end
                end += part["size"]
                if part["state"] == "active_allocated":
                    active.add((part["address"], part["requested_size"]))
            assert end == segment["address"] + segment["total_size"]
        assert active == {(tensor.data_ptr(), tensor.numel()) for tensor in live if tensor is not None}


def test_history_names_the_line_of_each_allocation(tmp_path):
    x = torch.ones(300, device="npu")
    memory._record_memory_history(stacks="python", max_entries=3)
    block(1)
    kept, line = x.median(), sys._getframe().f_lineno  # its sorted copy is workspace
    with pytest.raises(torch.OutOfMemoryError):
        block(1 << 40)
    memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    trace = snapshot["device_traces"][1]
    assert [(event["action"], event["size"]) for event in trace] == [
        ("free_requested", 1),
        ("free_completed", 1),
        ("alloc", 4),
        ("oom", 1 << 40),
    ]
    blocks = {part["address"]: part for segment in snapshot["segments"] for part in segment["blocks"]}
    assert blocks[kept.data_ptr()]["frames"] == trace[2]["frames"] and blocks[x.data_ptr()]["frames"] == []
    assert (trace[2]["frames"][0]["filename"], trace[2]["frames"][0]["line"]) == (__file__, line)
    assert "total_allocated" in _memory_viz.segsum(snapshot)

    memory._record_memory_history(None)
    assert memory._snapshot()["device_traces"][1] == []


@pytest.mark.parametrize(
    ("enabled", "context", "with_stack"),
    [("state", "all", []), ("all", "state", [False] * 3), ("all", "alloc", [True, False, False])],
)
def test_history_levels(enabled, context, with_stack):
    memory._record_memory_history(enabled, context, "python")
    kept = block(1)
    assert any(part["frames"] for segment in segments() for part in segment["blocks"])
    del kept
    assert [bool(event["frames"]) for event in memory._snapshot()["device_traces"][1]] == with_stack


def test_summary():
    kept = block(3 * MIB)
    rows = torch.npu.memory_summary().splitlines()
    assert {len(row) for row in rows} == {77} and "device ID 1" in rows[1]
    allocated = next(row for row in rows if "Allocated memory" in row)
    assert allocated.split("|")[2].strip() == f"{kept.numel() >> 10} KB"
    assert "pool" not in torch.npu.memory_summary(abbreviated=True)


def test_a_fraction_limits_one_device():
    fraction = 8 * MIB / torch.npu.get_device_properties().total_memory
    torch.npu.set_per_process_memory_fraction(fraction)
    assert [torch.npu.get_per_process_memory_fraction(index) for index in (0, 1)] == [1, fraction]
    kept = block(5 * MIB)
    for ask in (lambda: block(4 * MIB), lambda: kept + 1):
        with pytest.raises(torch.OutOfMemoryError, match=r"8\.00 MiB allowed"):
            ask()
    assert kept.to("npu:0").repeat(3).numel() == 15 * MIB
    torch.npu.set_per_process_memory_fraction(fraction / 8)  # less than is allocated
    with pytest.raises(torch.OutOfMemoryError):
        block(1)
    for wrong in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match="Invalid fraction value"):
            torch.npu.set_per_process_memory_fraction(wrong)


def test_allocator_settings():
    memory._set_allocator_settings(
        "Expandable_Segments: TRUE, roundup_power2_divisions:[256:1,>:4], per_process_memory_fraction:0.25,"
    )
    assert torch.npu.get_per_process_memory_fraction() == 0.25
    for wrong in ["typo:1", "max_split_size_mb", "max_split_size_mb:-1", "roundup_power2_divisions:[1", "]:[,"]:
        with pytest.raises(ValueError, match="expected"):
            memory._set_allocator_settings(f"per_process_memory_fraction:0.5,{wrong}")
    assert torch.npu.get_per_process_memory_fraction() == 0.25


def test_raw_blocks():
    address = torch.npu.caching_allocator_alloc(1000)
    assert torch.npu.memory_allocated() == 1024
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)


@pytest.mark.cpu_engine("the arenas")
def test_pinned_memory_is_cached_and_counted():
    torch.npu.host_empty_cache()
    torch.npu.reset_peak_host_memory_stats()
    before = torch.npu.host_memory_stats()
    pinned = torch.empty(5 * MIB, dtype=torch.uint8, pin_memory=True)
    address = pinned.data_ptr()
    assert pinned[7:].is_pinned()
    del pinned
    stats = torch.npu.host_memory_stats()
    assert stats["active_bytes.peak"] - 5 * MIB == stats["active_bytes.current"] == before["active_bytes.current"]
    assert stats["allocated_bytes.current"] >= 5 * MIB
    assert torch.empty(5 * MIB, dtype=torch.uint8, pin_memory=True).data_ptr() == address
    torch.npu.host_empty_cache()
    assert torch.npu.host_memory_stats()["allocated_bytes.current"] == before["allocated_bytes.current"]
    with pytest.raises(torch.OutOfMemoryError, match="pinned"):
        torch.empty(1 << 50, dtype=torch.uint8, pin_memory=True)


VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/one",
    "sys/fs/cgroup/jobs/one/memory.max": "max",
    "sys/fs/cgroup/jobs/memory.max": "5000",
    "sys/fs/cgroup/jobs/memory.current": "3000",
    "sys/fs/cgroup/jobs/memory.stat": "file 999\ninactive_file 200\nactive_file 30",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/hidden",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1500",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        (VERSION_2, 2230),
        (VERSION_2 | {"sys/fs/cgroup/jobs/memory.current": "9000"}, 0),
        (VERSION_1_IN_A_CONTAINER, 2600),
    ],
)
def test_host_memory_follows_control_groups(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable:  8 kB\nSwapFree: 1 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _C._available_host_memory(str(tmp_path)) == expected + 1024


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="poisoning would touch an eighth of the host")
@pytest.mark.cpu_engine("the arenas")
def test_running_out_of_host_memory_is_an_error(run_python):
    """The blocks are never written, so the host is promised away without being used."""
    program = """
        import itertools, pytest, torch, torch_npu
        kept = []
        with pytest.raises(torch.OutOfMemoryError, match="the host, where npu memory lives"):
            for index in itertools.cycle(range(64)):
                kept.append(torch.empty(1 << 28, dtype=torch.uint8, device=f"npu:{index}"))
        kept.clear()
        print(torch.empty(1 << 28, dtype=torch.uint8, device="npu:63")[:3].fill_(1).tolist())
    """
    assert run_python(program, TORCH_NPU_DEVICE_COUNT="64") == "[1, 1, 1]"
