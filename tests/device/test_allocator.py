import gc
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from engine_checks import ENGINE

MIB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@pytest.fixture(autouse=True)
def _second_device():
    """Other tests keep tensors on the first device."""
    gc.collect()
    torch.npu.set_device(1)
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.memory_allocated() == 0


def test_statistics():
    kept = [block(1), block(3 * MIB)]
    stats = torch.npu.memory_stats()
    assert stats["allocated_bytes.small_pool.current"] == 512
    assert stats["allocated_bytes.large_pool.current"] == 3 * MIB
    assert stats["requested_bytes.all.current"] == 3 * MIB + 1
    assert stats["allocation.all.current"] == 2
    kept.clear()
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (0, 3 * MIB + 512)


@pytest.mark.cpu_engine("the arenas")
def test_reserved_memory():
    kept = [block(1), block(3 * MIB)]
    free, total = torch.npu.mem_get_info()
    assert total - free == torch.npu.memory_reserved() == 6 * MIB
    kept.clear()
    assert torch.npu.memory_reserved() == 6 * MIB
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_results_count_as_allocated_and_temporaries_do_not():
    x = torch.rand(MIB, device="npu")
    torch.npu.reset_peak_memory_stats()
    median = x.median()  # sorts a copy
    assert torch.npu.max_memory_allocated() == 4 * MIB + 512
    assert ENGINE != "cpu" or torch.npu.max_memory_reserved() >= 8 * MIB
    del x, median
    assert torch.npu.memory_allocated() == 0


def test_cpu_tensors_stay_out_of_device_memory():
    torch.ones(4, device="npu").cpu()
    reserved = torch.npu.memory_reserved()
    assert (torch.ones(4 * MIB) + 1).is_cpu and torch.npu.memory_reserved() == reserved


@pytest.mark.cpu_engine("the arenas")
def test_blocks_split_and_merge():
    start = block(30 * MIB).data_ptr()
    parts = [block(9 * MIB) for _ in range(3)]
    assert start % (2 * MIB) == 0 and all(start <= part.data_ptr() < start + 30 * MIB for part in parts)
    for index in (0, 2, 1):
        parts[index] = None
    assert block(30 * MIB).data_ptr() == start


def test_random_lifetimes_never_overlap_and_keep_their_contents():
    rng = random.Random(0)
    live = []
    for step in range(600):
        if len(live) > 12:
            tensor, value = live.pop(rng.randrange(len(live)))
            assert tensor.min().item() == tensor.max().item() == value
        live.append((block(int(2 ** rng.uniform(0, 22))).fill_(step % 251), step % 251))
        if step % 50 == 0:
            torch.npu.empty_cache()


@pytest.mark.cpu_engine("the arenas")
def test_the_cache_stays_near_the_peak_with_varying_sizes(run_python):
    program = """
        import random, torch, torch_npu
        rng, live = random.Random(0), [None] * 6
        for step in range(3000):
            live[rng.randrange(6)] = torch.empty(rng.randrange(1 << 18, 1 << 23), device="npu")
        print(torch.npu.max_memory_reserved() / torch.npu.max_memory_allocated())
    """
    assert float(run_python(program)) < 1.5


@pytest.mark.parametrize(
    "ask",
    [
        lambda: block(1 << 36),
        lambda: block(1 << 62),
        lambda: torch.ones(1, device="npu").expand(1 << 20, 1 << 20) + 1,
        lambda: block(1).resize_(1 << 40),
        lambda: block(1).untyped_storage().resize_(1 << 40),
    ],
)
def test_more_than_the_chip_holds_is_refused(ask):
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory\. Tried to allocate"):
        ask()
    assert torch.ones(2, device="npu").sum().item() == 2


def test_threads_share_the_allocator():
    def work(seed):
        total = torch.zeros(257, device="npu:1")
        for step in range(300):
            total = total + torch.full((1 + (seed * step) % 7, 257), seed, device="npu:1").amax(0)
        return total.unique().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 300, 600, 900]
    assert torch.npu.memory_allocated() == 0


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan's own allocator is not fork-safe")
def test_a_child_forked_while_the_allocator_is_busy_can_free_tensors(run_python):
    program = """
        import os, signal, threading, torch, torch_npu
        x = torch.ones(8, device="npu")
        def churn():
            while True:
                torch._foreach_add([x] * 64, 1)
        threading.Thread(target=churn, daemon=True).start()
        statuses = set()
        for _ in range(40):
            inherited = x + 1
            if (child := os.fork()) == 0:
                signal.alarm(20)
                del inherited
                try:
                    torch.ones(1).npu()
                except RuntimeError as error:
                    os._exit(7 if "Cannot re-initialize NPU in forked subprocess" in str(error) else 1)
                os._exit(2)
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(statuses, flush=True)
        os._exit(0)
    """
    assert run_python(program) == "{7}"


def test_eight_threads_with_varying_shapes(run_python):
    script = Path(__file__).with_name("stress.py")
    program = f"import json, runpy; print(json.dumps(runpy.run_path({str(script)!r})['main'](500)))"
    report = json.loads(run_python(program))
    assert report["wrong"] == report["leaked_bytes"] == 0
    if ENGINE == "cpu" and "asan" not in os.environ.get("LD_PRELOAD", ""):  # it holds freed memory back
        resident = report["resident_mib_after_each_round"]
        assert resident[-1] - resident[1] < 8 and report["reserved_over_allocated"] < 1.5
