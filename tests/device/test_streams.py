import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def test_contexts_nest_and_restore_the_device_after_an_error():
    outer, inner = torch.npu.Stream(0), torch.npu.Stream(1)
    context = torch.npu.stream(inner)
    with torch.npu.stream(outer), torch.npu.stream(None):
        with pytest.raises(KeyError), context, context:
            assert (torch.npu.current_stream(), torch.npu.current_stream(0)) == (inner, outer)
            raise KeyError
        assert (torch.npu.current_stream(), torch.npu.current_stream(1)) == (outer, torch.npu.default_stream(1))
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.npu.current_stream).result() == torch.npu.default_stream()
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_streams_rotate_through_a_pool_for_each_priority():
    normal, high = ({torch.npu.Stream(priority=priority) for _ in range(40)} for priority in (0, -1))
    direct = {torch.npu.SyncLaunchStream() for _ in range(9)}
    assert (len(normal), len(high), len(direct)) == (32, 32, 4)
    handles = {stream.npu_stream for stream in (*normal, *high, *direct, *map(torch.npu.default_stream, (0, 1)))}
    assert len(handles) == 70 and 0 not in handles


def test_a_handle_names_its_stream():
    stream = torch.npu.Stream(1)
    assert torch.npu.ExternalStream(stream.npu_stream) == stream
    for refused in (lambda: torch.npu.ExternalStream(1 << 40), lambda: torch.npu.ExternalStream(stream.npu_stream, 0)):
        with pytest.raises(RuntimeError, match="expected"):
            refused()


def test_raw_streams():
    handle = ctypes.c_void_p()
    with torch.npu.device(1):
        assert torch.npu.npurt().npuStreamCreate(ctypes.addressof(handle)) == 0
    with torch.npu.stream(torch.npu.ExternalStream(handle.value)):
        assert (torch.npu.current_device(), torch.npu.current_stream().npu_stream) == (1, handle.value)
    assert torch.npu.npurt().npuStreamDestroy(handle.value) == 0


@pytest.mark.parametrize("wrong", [{"stream_id": 1}, {"stream_id": -1}, {"device_index": 256}, {"device_type": 0}])
def test_a_stream_that_does_not_exist_is_refused(wrong):
    default = torch.npu.default_stream()
    with pytest.raises(RuntimeError, match=r"Unrecognized stream|Invalid device id"):
        torch.npu.Stream(**{"stream_id": 0, "device_index": 0, "device_type": default.device_type} | wrong)


def test_backward_runs_on_the_stream_of_its_forward():
    seen, side = [], torch.npu.Stream()
    x = torch.ones(2, device="npu", requires_grad=True)
    with torch.npu.stream(side):
        y = x * 2
        y.register_hook(lambda _: seen.append(torch.npu.current_stream()))
        y.sum().backward()
    assert seen == [side] and x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("kind", [torch.npu.Event, torch.Event])
def test_timing(kind):
    start, end = torch.npu.Event(enable_timing=True), kind(enable_timing=True)
    assert "uninitialized" in repr(start)
    with pytest.raises((RuntimeError, ValueError), match="recorded"):
        start.elapsed_time(end)
    before = time.monotonic()
    torch.npu.Stream().record_event(start).synchronize()
    time.sleep(0.002)
    end.record()
    end.synchronize()
    after = time.monotonic()
    assert 2 <= start.elapsed_time(end) <= (after - before) * 1e3
    assert before * 1e6 - 1 <= start.recorded_time() <= after * 1e6


def test_events_without_timing_and_wrong_arguments_are_refused():
    stream = torch.npu.current_stream()
    event = stream.record_event()
    stream.synchronize()
    assert isinstance(event, torch.npu.Event) and event.query()
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        event.elapsed_time(event)
    for method in (event.record, event.wait, event.elapsed_time, stream.wait_stream, torch.npu.set_stream):
        with pytest.raises(TypeError, match="expected"):
            method(3)


def test_sync_debug_mode():
    x = torch.ones(2, device="npu")
    try:
        torch.npu.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing.*nonzero"):
            x.nonzero()
        torch.npu.set_sync_debug_mode(2)
        (x + 1).to("npu:1").to("cpu", non_blocking=True)
        for waits in (x.cpu, x.sum().item):
            with pytest.raises(RuntimeError, match="synchronizing"):
                waits()
        with pytest.raises(RuntimeError, match="invalid value"):
            torch.npu.set_sync_debug_mode(3)
        assert torch.npu.get_sync_debug_mode() == 2
    finally:
        torch.npu.set_sync_debug_mode("default")
    assert x.tolist() == [1, 1]


def test_the_accelerator_module_sees_the_same_device():
    accelerator = torch.accelerator
    assert (accelerator.current_accelerator().type, accelerator.device_count()) == ("npu", 2)
    with accelerator.device_index(1), torch.Stream() as stream:
        assert torch.npu.current_stream() == stream == accelerator.current_stream(1)
        kept = torch.ones(3, device="npu")
        accelerator.synchronize()
        assert accelerator.memory_stats() == torch.npu.memory_stats(kept.device)
        assert accelerator.get_memory_info() == torch.npu.mem_get_info(1)
    assert torch.bfloat16 in accelerator.get_device_capability()["supported_dtypes"]
