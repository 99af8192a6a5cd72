import sys
import unittest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.testing import common_utils as utils
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU


def skips(decorator):
    try:
        assert decorator(lambda value: value + 1)(1) == 2
    except unittest.SkipTest:
        return True
    return False


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("Ascend910B3", "Ascend910B"),
        ("Ascend310P3", "Ascend310P"),
        ("Ascend910_9391", "Ascend910_93"),
        ("Ascend950PR_9589", "Ascend950"),
    ],
)
def test_supported_devices_matches_the_family_at_call_time(monkeypatch, chip, family):
    listed = utils.SupportedDevices(["Ascend910A", family])
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda index: chip)
    assert not skips(listed)
    assert skips(utils.SupportedDevices(["Ascend910A", "Ascend910", chip]))


@pytest.mark.parametrize(("family", "skipped"), [("Ascend910B", 0), ("Ascend310P", 1)])
def test_supported_devices_on_a_class(family, skipped):
    @utils.SupportedDevices([family])
    class Case(unittest.TestCase):
        def runTest(self):
            self.fail()

    result = Case().run()
    assert (len(result.skipped), len(result.failures)) == (skipped, 1 - skipped)


@pytest.mark.parametrize(("version", "skipped"), [("8.1.RC1", False), ("9.0.0", False), ("9.1.0", True)])
def test_skip_by_cann_version(version, skipped):
    assert skips(utils.SkipIfNotGteCANNVersion(version)) == skipped


def test_skip_with_too_few_devices():
    assert [skips(skipIfUnsupportMultiNPU(count)) for count in (1, 2, 3)] == [False, False, True]


@pytest.mark.parametrize("present", [True, False])
def test_skip_without_lapack(monkeypatch, present):
    monkeypatch.setattr(torch._C, "has_lapack", present)
    assert skips(utils.SkipIfNoLapack()) != present


def test_skip_unregistered_operator(monkeypatch):
    assert skips(utils.SkipIfNotRegistered("Known", "missing"))
    monkeypatch.setitem(sys.modules, "caffe2.python.core", SimpleNamespace(_REGISTERED_OPERATORS={"Known"}))
    assert not skips(utils.SkipIfNotRegistered("Known", "missing"))
    assert skips(utils.SkipIfNotRegistered("Unknown", "missing"))


def test_device_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("SET_NPU_DEVICE", raising=False)
    assert utils.get_npu_device() == "npu:0"
    selected = []
    monkeypatch.setenv("SET_NPU_DEVICE", "3")
    monkeypatch.setattr(torch_npu.npu, "set_device", selected.append)
    assert utils.set_npu_device() == "npu:3"
    assert selected == ["npu:3"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize("shape", [(), [3, 4]])
def test_common_tensor_follows_the_numpy_seed(dtype, shape):
    np.random.seed(5)
    cpu, npu = utils.create_common_tensor([dtype, -1, shape], -20, 20)
    expected = np.random.RandomState(5).uniform(-20, 20, shape).astype(dtype)
    assert (cpu.device.type, npu.device.type) == ("cpu", "npu")
    np.testing.assert_array_equal(cpu.numpy(), expected, strict=True)
    np.testing.assert_array_equal(npu.cpu().numpy(), expected, strict=True)


def test_factories_apply_the_format():
    for cpu, npu in (
        utils.create_common_tensor([np.float32, 2, (2, 3, 4, 5)], 0, 1),
        utils.create_dtype_tensor((2, 3, 4, 5), torch.float16, npu_format=2),
    ):
        assert torch_npu.get_npu_format(npu) == 2
        assert torch.equal(cpu, npu.cpu())


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int32])
def test_dtype_tensor(dtype):
    cpu, npu = utils.create_dtype_tensor((200,), dtype, min_value=-1, max_value=1, no_zero=True)
    assert (cpu.dtype, npu.dtype, npu.device.type) == (dtype, dtype, "npu")
    assert torch.equal(cpu, npu.cpu())
    assert cpu.all()
    assert cpu.float().abs().max() <= 1


def test_other_dtypes_give_int32_with_both_bounds():
    cpu, _ = utils.create_dtype_tensor((500,), torch.int64, min_value=-1, max_value=1)
    assert cpu.dtype == torch.int32
    assert set(cpu.tolist()) == {-1, 0, 1}


def test_broadcast_cases_run_on_both_devices():
    calls = []

    def add(x, y):
        calls.append((x.device.type, y.shape))
        return x + y

    results = utils.test_2args_broadcast(add)
    assert calls == [("cpu", (1, 1, 1)), ("npu", (1, 1, 1)), ("cpu", (4, 5)), ("npu", (4, 5))]
    assert [cpu.shape for cpu, _ in results] == [(2, 3, 4, 5)] * 2
    assert all(np.array_equal(cpu, npu) for cpu, npu in results)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_rng_state_is_restored_even_after_an_error(device):
    with pytest.raises(KeyError), utils.freeze_rng_state():
        inside = torch.rand(4, device=device)
        raise KeyError
    assert torch.equal(inside.cpu(), torch.rand(4, device=device).cpu())


@pytest.mark.parametrize(("shape", "indices"), [((), []), ((2,), [0, 1]), ((2, 1), [(0, 0), (1, 0)])])
def test_iter_indices(shape, indices):
    assert list(utils.iter_indices(torch.empty(shape))) == indices


def test_is_iterable():
    assert [utils.is_iterable(x) for x in ([], torch.ones(1), 1, torch.tensor(1))] == [True, True, False, False]


def profile(*names):
    return SimpleNamespace(key_averages=lambda: [SimpleNamespace(key=name) for name in names])


def test_operators_in_profile():
    recorded = profile("cached_slice", "add")
    assert utils.check_operators_in_prof(["slice", "add"], recorded, ["mul"])
    assert not utils.check_operators_in_prof(["slice", "mul"], recorded)
    assert not utils.check_operators_in_prof(["add"], recorded, ["slice"])
    with pytest.warns(UserWarning, match="no operators"):
        assert not utils.check_operators_in_prof([], profile())


def test_cycles_per_ms_calibrates_sleep():
    cycles = int(20 * utils.get_cycles_per_ms())
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    torch.npu._sleep(cycles)
    end.record()
    end.synchronize()
    # Wide, because a busy machine stretches either measurement.
    assert 1 < start.elapsed_time(end) < 2000


def test_scaling_case_has_equal_but_separate_models():
    *models, first, second, batches, loss, overflow_step = utils._create_scaling_case(
        optimizer_kwargs={"momentum": 0.5}
    )
    control, scaled = (list(model.parameters()) for model in models)
    assert all(torch.equal(a, b) and a.data_ptr() != b.data_ptr() for a, b in zip(control, scaled, strict=True))
    for optimizer, parameters in ((first, control), (second, scaled)):
        assert optimizer.param_groups[0]["params"][0] is parameters[0]
        assert (optimizer.defaults["lr"], optimizer.defaults["momentum"]) == (1.0, 0.5)
    assert (len(batches), overflow_step) == (4, 2)
    assert loss(models[0](batches[0][0]), batches[0][1]).device.type == "npu"
