import json

import pytest
import torch
from engine_checks import SIMULATED

from torch_npu import _C, _registration

COUNTS = [
    ({}, 1),
    ({"LOCAL_WORLD_SIZE": "4"}, 4),
    ({"LOCAL_WORLD_SIZE": "4", "ASCEND_RT_VISIBLE_DEVICES": "5,6"}, 2),
    ({"LOCAL_WORLD_SIZE": "4", "ASCEND_RT_VISIBLE_DEVICES": "5,6", "TORCH_NPU_DEVICE_COUNT": " 3 "}, 3),
    ({"TORCH_NPU_DEVICE_COUNT": "", "ASCEND_RT_VISIBLE_DEVICES": " 0, 1 ,2"}, 3),
    ({"ASCEND_RT_VISIBLE_DEVICES": ""}, 0),
    ({"ASCEND_RT_VISIBLE_DEVICES": "-1"}, 0),
    ({"ASCEND_RT_VISIBLE_DEVICES": "0,1;2"}, 2),
    ({"ASCEND_RT_VISIBLE_DEVICES": "0,,2"}, 1),
    ({"ASCEND_RT_VISIBLE_DEVICES": "0,1,"}, 2),
    ({"ASCEND_RT_VISIBLE_DEVICES": "3,3"}, 1),
    ({"TORCH_NPU_DEVICE_COUNT": "0"}, 0),
]


def test_device_count_follows_the_environment_until_first_use(run_python):
    program = f"""
        import os, torch, torch_npu
        from unittest import mock
        torch.manual_seed(1)
        counts = []
        for settings in {[settings for settings, _ in COUNTS]!r}:
            with mock.patch.dict(os.environ, settings):
                counts.append(torch.npu.device_count())
                assert torch.npu.is_available() == (counts[-1] > 0)
        os.environ["TORCH_NPU_DEVICE_COUNT"] = "5"
        torch.ones(1, device="npu:4")
        os.environ["TORCH_NPU_DEVICE_COUNT"] = "1"
        print(counts + [torch.npu.device_count()])
    """
    assert json.loads(run_python(program)) == [count for _, count in COUNTS] + [5]


def test_a_bad_setting_is_named_at_first_use_and_can_be_corrected(run_python):
    program = """
        import os, pytest, torch, torch_npu
        for name, value, error in [
            ("TORCH_NPU_CHIP", "H100", ValueError),
            ("TORCH_NPU_DEVICE_COUNT", "two", ValueError),
            ("TORCH_NPU_DEVICE_COUNT", "-1", ValueError),
            ("TORCH_NPU_DEVICE_COUNT", "1000", ValueError),
            ("TORCH_NPU_ENGINE", "tpu", ValueError),
        ]:
            os.environ[name] = value
            with pytest.raises(error, match=f"{name}.*{value}"):
                torch.ones(1).npu()
            del os.environ[name]
        os.environ["TORCH_NPU_ENGINE"] = " CPU "
        print(torch.ones(1).npu().item())
    """
    assert run_python(program) == "1.0"


def test_cuda_without_what_it_needs_is_an_error_that_says_what_to_do(run_python):
    program = """
        import pytest, torch, torch_npu
        for _ in range(2):
            with pytest.raises(RuntimeError, match="TORCH_NPU_ENGINE=cuda needs.*unset TORCH_NPU_ENGINE") as caught:
                torch.ones(1).npu()
        assert not torch.npu.is_initialized()
        print(caught.value)
    """
    message = run_python(program, TORCH_NPU_ENGINE=" CUDA ", CUDA_VISIBLE_DEVICES="")
    if not (torch.version.cuda or SIMULATED):
        assert "a CUDA build of PyTorch" in message and "make build CUDA=1" in message
    elif not _C._has_cuda_kernels():
        assert "built without it" in message and "make build CUDA=1" in message
    else:
        assert "an NVIDIA GPU" in message and "CUDA_VISIBLE_DEVICES" in message


def test_cpu_programs_run_when_all_devices_are_hidden(run_python):
    program = """
        import pytest, torch, torch_npu
        x = torch.ones(2, requires_grad=True)
        (3 * x).sum().backward()
        with pytest.raises(RuntimeError, match="device count of 0"):
            x.npu()
        print(x.grad.tolist())
    """
    assert run_python(program, ASCEND_RT_VISIBLE_DEVICES="") == "[3.0, 3.0]"


@pytest.mark.parametrize(
    ("setting", "expected"), [(" ascend910b4 ", "Ascend910B4 224 ND"), ("310P3", "Ascend310P3 202 FRACTAL_NZ")]
)
def test_chip_profile(run_python, setting, expected):
    program = """
        import torch, torch_npu
        cast = torch_npu.npu_format_cast(torch.ones(2, 2).npu(), 29)
        print(torch.npu.get_device_name(), torch.npu.get_soc_version(), torch_npu.get_npu_format(cast))
    """
    assert run_python(program, TORCH_NPU_CHIP=setting) == expected


def test_default_chip():
    properties = torch.npu.get_device_properties("npu:1")
    assert (properties.name, properties.total_memory, properties.cube_core_num) == ("Ascend910B3", 62420 << 20, 20)
    assert properties.uuid != torch.npu.get_device_properties(0).uuid
    assert torch.npu.is_bf16_supported()


def test_cann_version():
    at_least = torch.npu.utils._is_gte_cann_version
    assert torch.npu.utils.get_cann_version() == "9.0.0"
    assert all(map(at_least, ["8.1.RC1", "9.0.RC2", "9.0.0"]))
    assert not any(map(at_least, ["9.0.1", "9.1.RC1", "10.0.0"]))


def test_the_transfer_switch_redirects_a_script_that_never_mentions_npu(run_python, monkeypatch):
    assert run_python("import torch; print(torch.ones(1).cuda().device)", TORCH_TRANSFER_TO_NPU=" 1 ") == "npu:0"
    monkeypatch.setenv("TORCH_TRANSFER_TO_NPU", "yes")
    with pytest.raises(ValueError, match=r"TORCH_TRANSFER_TO_NPU.*'yes'"):
        _registration.wants_transfer()
