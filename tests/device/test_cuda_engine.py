"""What only the CUDA engine does. The simulator tells where work was queued, and which waits are missing."""

import gc
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from engine_checks import ENGINE, SIMULATED

import torch_npu
from torch_npu import check

pytestmark = pytest.mark.skipif(ENGINE != "cuda", reason="needs TORCH_NPU_ENGINE=cuda")
simulated = pytest.mark.skipif(not SIMULATED, reason="needs the simulated GPU")
gpu = torch.ops.simulated_gpu
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _idle():
    gc.collect()
    for index in range(2):
        torch.npu.synchronize(index)
    if SIMULATED:
        gpu.take_launches(), gpu.take_races()


def places(operator=""):
    """The GPU and the stream of each launch since the last call."""
    launches = (launch.split() for launch in gpu.take_launches())
    return [(int(index), int(stream)) for name, index, stream in launches if name.startswith(f"aten::{operator}")]


def place_of(stream):
    gpu.take_launches()
    with torch.npu.stream(stream):
        torch.empty(1, device="npu").zero_()
    return places()[0]


def test_programs_see_no_gpu():
    assert not torch.cuda.is_available() and torch.cuda.device_count() == 0
    assert torch.accelerator.current_accelerator().type == "npu"


def test_results_are_adopted_without_a_copy(library):
    addresses = []

    def twice(x):
        assert x.is_cuda
        result = x + x
        addresses.extend([x.data_ptr(), result.data_ptr()])
        return result

    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", twice, "CUDA")
    x = torch.ones(300, device="npu:1")
    before = torch.npu.memory_allocated(1)
    y = torch.ops.npu_tests.twice(x)
    assert addresses[0] == x.data_ptr() and y.device == x.device and y.sum().item() == 600
    assert torch.npu.memory_allocated(1) == before + 1536
    if SIMULATED:
        gpu.take_launches()
        x + x
        assert gpu.take_launches() == ["aten::add 1 0"]


@simulated
def test_work_joins_the_queue_of_the_current_stream():
    first, second, other = torch.npu.Stream(0), torch.npu.Stream(0, priority=-1), torch.npu.Stream(1)
    found = [place_of(stream) for stream in (first, second, other, first, *map(torch.npu.default_stream, (0, 1)))]
    assert [index for index, _ in found] == [0, 0, 1, 0, 0, 1] and found[0] == found[3] and len(set(found)) == 5
    assert found[4:] == [(0, 0), (1, 0)]
    x = torch.ones(2, device="npu:1")
    with torch.npu.stream(other), torch.npu.device(0):
        x.neg()
        assert gpu.current() == [0, 0]  # as the program had left CUDA
    assert places("neg") == [found[2]]


@simulated
def test_backward_and_other_threads_use_their_streams():
    side = torch.npu.Stream(1)
    expected = place_of(side)
    with torch.npu.stream(side):
        x = torch.ones(2, device="npu", requires_grad=True)
        loss = x.tanh().sum()
        thread = threading.Thread(target=lambda: torch.empty(2, device="npu:1").neg())
        thread.start(), thread.join()
    assert places("neg") == [(1, 0)]
    torch.npu.current_stream(1).wait_stream(side)
    loss.backward()
    assert places("tanh_backward") == [expected]
    x.grad.cpu()
    assert gpu.take_races() == []


@simulated
@pytest.mark.parametrize("wait", ["none", "stream", "event", "host", "device", "query"])
def test_waits_reach_the_gpu(wait):
    side = torch.npu.Stream()
    with check.mode("off"):
        with torch.npu.stream(side):
            x = torch.ones(4, device="npu")
            event = side.record_event()
        {
            "none": lambda: None,
            "stream": lambda: torch.npu.current_stream().wait_stream(side),
            "event": event.synchronize,
            "host": side.synchronize,
            "device": torch.npu.synchronize,
            "query": lambda: (event.query(), event.query()) == (False, True) or pytest.fail("done too early"),
        }[wait]()
        x.neg()
    assert gpu.take_races() == (["aten::neg"] if wait == "none" else [])


@simulated
def test_the_checker_believes_only_a_query_that_succeeds():
    side = torch.npu.Stream()
    with check.mode("error"):
        with torch.npu.stream(side):
            x, y = torch.ones(4, device="npu"), torch.ones(4, device="npu")
        assert not side.query()
        with pytest.raises(RuntimeError, match="race"):
            x.neg()
        assert side.query()
        y.neg()


@simulated
@pytest.mark.parametrize("recorded", [False, True])
def test_record_stream_holds_a_block(recorded):
    side, x = torch.npu.Stream(), torch.ones(4, device="npu")
    side.wait_stream(torch.npu.current_stream())
    with check.mode("off"), torch.npu.stream(side):
        x.neg()
    if recorded:
        x.record_stream(side)
    del x
    assert gpu.take_races() == ([] if recorded else ["free"])


COPY_BETWEEN_DEVICES = """
    import torch, torch_npu
    with torch.npu.stream(torch.npu.Stream(0)), torch.npu.stream(torch.npu.Stream(1)):
        x, y = torch.ones(4, 3, device="npu:0"), torch.zeros(3, 4, device="npu:1")
        y.copy_(x.t())
        x.zero_()
        picked = y[torch.zeros(2, dtype=torch.long, device="npu:0")]
        launches = torch.ops.simulated_gpu.take_launches()
        print(picked.sum().item(), torch.ops.simulated_gpu.take_races(), len({each.split()[1] for each in launches}))
"""


@simulated
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_copy_between_devices_follows_and_precedes_both_streams(run_python, gpus):
    visible = ",".join(map(str, range(gpus)))
    assert (
        run_python(COPY_BETWEEN_DEVICES, TORCH_NPU_DEVICE_COUNT="2", CUDA_VISIBLE_DEVICES=visible) == f"8.0 [] {gpus}"
    )


@simulated
@pytest.mark.parametrize(
    ("make_host", "returns_early"),
    [
        (lambda: torch.empty(4, 4, pin_memory=True), True),
        (lambda: torch.empty(4, 4).pin_memory(), True),
        (lambda: torch.empty(4, 4), False),
        (lambda: torch.empty(4, 4, pin_memory=True).t(), False),
        (lambda: torch.empty(4, 4, pin_memory=True, dtype=torch.float64), False),
    ],
)
def test_copies_return_early_only_where_the_chips_do(make_host, returns_early):
    make_host().copy_(torch.ones(4, 4, device="npu"), non_blocking=True)
    assert torch.npu.current_stream().query() != returns_early


def test_a_pinned_block_may_be_freed_during_its_copy():
    copies = []
    with check.mode("error"):
        for value in range(50):
            host = torch.empty(MIB, pin_memory=True).fill_(value)
            assert host.is_pinned()
            copies.append(host.to("npu", non_blocking=True)[::4096].clone())
        assert torch.stack(copies).unique(dim=1).flatten().tolist() == list(range(50))


@simulated
@pytest.mark.parametrize("ask", [lambda x: x.new_empty(16 * MIB), lambda x: x.expand(16 * MIB) + 1])
def test_a_full_gpu_raises_the_devices_error(ask):
    x, failures = torch.ones(1, device="npu"), torch.npu.memory_stats()["num_ooms"]
    gpu.leave_room(0, 32 * MIB)
    try:
        assert torch.npu.mem_get_info()[0] <= 32 * MIB
        with pytest.raises(torch.OutOfMemoryError, match=r"^NPU out of memory\. Tried to allocate 64\.00 MiB.*GPU 0"):
            ask(x)
    finally:
        gpu.leave_room(0, None)
    assert torch.npu.memory_stats()["num_ooms"] == failures + 1 and ask(x).numel() == 16 * MIB


def test_reserved_memory_is_the_gpus_cache():
    kept = torch.empty(64 * MIB, dtype=torch.uint8, device="npu")
    blocks = [block for segment in torch.npu.memory_snapshot() for block in segment["blocks"]]
    assert (kept.data_ptr(), kept.numel()) in {(block["address"], block["size"]) for block in blocks}
    del kept
    reserved = torch.npu.memory_reserved()
    torch.npu.empty_cache()
    assert torch.npu.memory_allocated() <= torch.npu.memory_reserved() <= reserved - 64 * MIB


def _written_product(device):
    x = torch.arange(12, device=device).view(3, 4)
    x[:, :3].addmm_(x.clone(), x.t().clone(), beta=2)
    return torch.mm(x, x.t(), out=x.new_empty(0))


@pytest.mark.filterwarnings("ignore:The cuda engine ran")
@pytest.mark.parametrize(
    "compute",
    [
        _written_product,
        lambda device: torch.histogram(torch.arange(9.0, device=device), 3).hist,
        lambda device: F.conv1d(*[torch.arange(6, device=device).view(1, 2, 3)] * 2),
        lambda device: torch.linalg.lstsq(*[torch.ones(3, 2, device=device)] * 2, driver="gelsd").solution,
    ],
)
def test_what_cuda_refuses_runs_on_the_host(compute):
    result = compute("npu")
    assert result.is_npu and torch.equal(result.cpu(), compute("cpu"))


def test_the_host_is_used_with_one_warning(library):
    library.define("on_host(Tensor(a!) x, Tensor y) -> bool")
    library.impl("on_host", lambda x, y: x.add_(1).is_cpu and y[0].item() == 1, "CPU")
    x = torch.zeros(3, device="npu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [torch.ops.npu_tests.on_host(x[1:], x[2:]) for _ in range(2)] == [True, False]
    assert x.tolist() == [0, 2, 2]
    assert sum("npu_tests::on_host on the host" in str(each.message) for each in caught) == 1


@pytest.fixture
def allow_tf32():
    def allow(in_matmul):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, in_matmul

    yield allow
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def test_tf32_follows_the_switches_for_hf32(monkeypatch, allow_tf32):
    x = torch.ones(1, 1, 2, 2, device="npu")
    for matmul, convolution in [(False, True), (True, False), (True, True), (False, False)]:
        allow_tf32(in_matmul=False)
        monkeypatch.setattr(torch.npu.matmul, "allow_hf32", matmul)
        monkeypatch.setattr(torch.npu.conv, "allow_hf32", convolution)
        F.conv2d(x, x)
        assert torch.backends.cudnn.allow_tf32 == (matmul and convolution)
        assert torch.backends.cuda.matmul.allow_tf32 == matmul


def test_fp32_keeps_its_precision_whatever_pytorch_allows(allow_tf32):
    allow_tf32(in_matmul=True)
    x, identity = torch.full((256, 256), 1 + 2**-11, device="npu"), torch.eye(256, device="npu")
    assert torch.equal(x @ identity, x)
    assert torch.equal(F.conv1d(x[None], identity[..., None])[0], x)


def test_lists_and_rms_norm_take_pytorchs_fused_kernels():
    def step(device):
        torch.manual_seed(0)
        x, weight = (torch.randn(shape).to(device).requires_grad_() for shape in [(3, 70), (70,)])
        F.rms_norm(x, (70,), weight).square().sum().backward()
        return torch._foreach_add([x.grad, weight.grad, weight.grad[:0]], 1)

    with torch_npu._C._OperatorLog() as log:
        results = step("npu")
    torch.testing.assert_close(results, step("cpu"), check_device=False)
    for name in ("_fused_rms_norm", "_fused_rms_norm_backward", "_foreach_add"):
        assert ("after", f"aten::{name}") in log.events
    apart = torch._foreach_add([torch.ones(2, device=f"npu:{index}") for index in range(2)], 1)
    assert [(each.device.index, each.tolist()) for each in apart] == [(0, [2, 2]), (1, [2, 2])]


def test_dlpack_shares_the_gpus_memory():
    x = torch.ones(4, device="npu")
    shared = torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))
    shared.add_(1)
    assert shared.is_npu and x.tolist() == [2] * 4
