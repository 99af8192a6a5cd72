import copy
import io
import time

import pytest
import torch
from engine_checks import equals_host
from torch import nn


def test_round_trip_copies():
    host = torch.arange(6.0).view(2, 3)
    for moved in (host.npu(), host.to("npu"), torch.tensor(host.tolist(), device="npu")):
        assert moved.device == torch.device("npu:0") and moved.is_npu and not moved.is_cpu
        assert moved.type() == "torch.npu.FloatTensor"
        assert moved.data_ptr() != host.data_ptr()
        assert torch.equal(moved.cpu(), host)
    assert "device='npu:0'" in repr(host.npu())


@pytest.mark.parametrize(
    "make",
    [
        lambda **on: torch.zeros(2, 3, **on),
        lambda **on: torch.full((2,), 7, dtype=torch.int8, **on),
        lambda **on: torch.arange(2, 11, 3, **on),
        lambda **on: torch.linspace(0, 1, 5, **on),
        lambda **on: torch.eye(3, 4, **on),
        lambda **on: torch.tril_indices(3, 3, **on),
        lambda **on: torch.hann_window(8, **on),
        lambda **on: torch.ones(0, 3, **on),
        lambda **on: torch.empty_strided((2, 3), (1, 4), **on).fill_(1),
        lambda **on: torch.empty(2, 3, 4, 5, memory_format=torch.channels_last, **on).zero_(),
    ],
)
def test_factories(make):
    made, expected = make(device="npu:1"), make()
    assert made.device == torch.device("npu:1") and made.stride() == expected.stride()
    assert equals_host(made, expected)


def test_numpy_is_refused():
    with pytest.raises(TypeError, match="npu"):
        torch.ones(2).npu().numpy()


def test_current_device():
    with torch.npu.device(1):
        assert torch.ones(1).npu().device.index == torch.npu.current_device() == 1
        assert (torch.ones(1, device="npu:0") + 1).device.index == 0
    assert torch.npu.current_device() == 0
    torch.npu.set_device("npu:1")
    assert torch.accelerator.current_device_index() == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="npu:2"),
        lambda: torch.ones(1).npu(100),
        lambda: torch.npu.set_device(2),
        lambda: torch.npu.set_device(256),
        lambda: torch.npu.get_device_name(2),
        lambda: torch.npu.memory_allocated(2),
        lambda: torch.npu.Stream(2),
        lambda: torch.Generator("npu:2"),
    ],
)
def test_unknown_device_index(use):
    with pytest.raises((RuntimeError, AssertionError), match="Invalid device id"):
        use()


def test_gradients_cross_devices():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (x.npu().square().to("npu:1") * 3).cpu().sum().backward()
    assert x.grad.tolist() == [6, 12]


def test_moving_a_module_keeps_tied_weights_and_lazy_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.LazyLinear(2))
    weight = model[1].weight = model[0].weight
    model.npu()
    assert model[0].weight is model[1].weight is weight and weight.is_npu
    assert model(torch.ones(4, 3).npu()).shape == (4, 2)
    assert model.cpu()[1].weight is weight and weight.is_cpu


def test_training_matches_the_cpu():
    host = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    )
    device = copy.deepcopy(host).npu()
    images, labels = torch.randn(6, 3, 8, 8), torch.randint(5, (6,))
    for model, where in ((host, "cpu"), (device, "npu")):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(where)), labels.to(where)).backward()
            optimizer.step()
    torch.testing.assert_close(device.state_dict(), host.state_dict(), check_device=False)


def test_save_load_and_deepcopy():
    x = torch.arange(6.0).view(2, 3).npu(1)
    file = io.BytesIO()
    torch.save([x, x[1]], file)
    file.seek(0)
    for whole, row in (torch.load(file), copy.deepcopy([x, x[1]])):
        assert whole.device == x.device and torch.equal(whole, x)
        assert row.data_ptr() == whole[1].data_ptr()


def test_pinned_memory():
    host = torch.arange(4.0)
    pinned = host.pin_memory()
    assert pinned.is_pinned() and not host.is_pinned()
    returned = pinned.npu(non_blocking=True).to("cpu", non_blocking=True)
    torch.npu.synchronize()
    assert torch.equal(returned, host)


def test_streams_and_events():
    side = torch.npu.Stream(1)
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side and torch.npu.current_device() == 1
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1) != side and torch.npu.current_device() == 0

    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    start.synchronize()
    time.sleep(0.01)
    end.record()
    side.wait_event(end)
    assert start.elapsed_time(end) >= 10 and end.query()
