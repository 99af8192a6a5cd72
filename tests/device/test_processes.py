import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from engine_checks import ENGINE

not_sanitized = pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan is not fork-safe")


@not_sanitized
def test_any_first_use_starts_the_device_and_no_query_does(run_python):
    program = """
        import os, pytest, torch, torch_npu

        def child_can_use_the_device():
            if (child := os.fork()) == 0:
                refusals = 0
                for use in (lambda: torch.ones(1).npu(), lambda: torch_npu.empty_with_format([1], device="npu")):
                    try:
                        use()
                    except RuntimeError as error:
                        refusals += "Cannot re-initialize NPU in forked subprocess" in str(error)
                os._exit(refusals)
            return {0: True, 2: False}[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]

        torch.manual_seed(0)
        torch.npu.is_available(), torch.npu.get_device_name(), torch.npu.empty_cache(), torch.accelerator.empty_cache()
        assert torch.npu.memory_allocated() == torch.accelerator.memory_allocated() == 0
        assert not torch.npu.is_initialized() and child_can_use_the_device()

        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "typo:1"
        with pytest.raises(ValueError, match="PYTORCH_NPU_ALLOC_CONF.*typo"):
            torch.npu.init()
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "per_process_memory_fraction:0.5"
        kept = torch_npu.empty_with_format([1], device="npu")
        assert torch.npu.is_initialized() and not child_can_use_the_device()
        print(torch.npu.memory_allocated(), torch.npu.get_per_process_memory_fraction())
    """
    assert run_python(program) == "512 0.5"


@not_sanitized
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_workers_feed_pinned_batches():
    data = torch.arange(40.0).view(10, 4)
    total = torch.zeros(4, device="npu")
    loader = torch.utils.data.DataLoader(data, 3, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    for batch in loader:
        assert batch.is_pinned()
        total += batch.npu(non_blocking=True).sum(0)
    assert torch.equal(total.cpu(), data.sum(0))


def test_device_memory_is_not_shared_with_other_processes():
    with pytest.raises(NotImplementedError, match="between processes"):
        ForkingPickler.dumps(torch.ones(2, device="npu"))


def test_the_command_line_describes_the_device(run_python):
    program = "import runpy; runpy.run_module('torch_npu', run_name='__main__')"
    facts = dict(line.split("  ", 1) for line in run_python(program, TORCH_NPU_CHIP="910b4").splitlines())
    assert "Ascend910B4" in facts["Chip profile"] and facts["Engine"].strip() == ENGINE
    assert facts["PyTorch"].strip() == torch.__version__ and facts["CANN followed"].strip() == "9.0.0"


def test_submodules_import_under_both_names():
    import torch.npu.memory

    import torch_npu.npu.memory

    assert torch.npu.memory is torch_npu.npu.memory and torch.npu.memory.__name__ == "torch_npu.npu.memory"
