import pytest
import torch
from torch.utils.checkpoint import checkpoint

f32, f64 = torch.float32, torch.float64
THIRD = 1 / 3


@pytest.mark.parametrize("dtype", [torch.float16, f32, torch.int64, torch.bool])
def test_a_dtype_alone_gives_float32(dtype):
    x = torch.ones(3, dtype=dtype, device="npu")
    for result in (x.double(), x.to(f64), x.to(dtype=f64, copy=True)):
        assert (result.dtype, result.tolist()) == (f32, [1, 1, 1])
        assert result.data_ptr() != x.data_ptr()


def test_other_ways_give_float64():
    x, wide = torch.ones(3, device="npu"), torch.full((3,), THIRD, dtype=f64).npu()
    results = [x.to("npu", f64), x.to("cpu", f64), x.to(wide), x.type_as(wide), x.sum(dtype=f64), x.cpu().double()]
    assert {result.dtype for result in results} == {f64}
    assert wide.double() is wide
    assert wide.to(f64, copy=True).tolist() == [THIRD] * 3


def test_gradients_of_float64_tensors_stay_float64():
    def gradients(device):
        wide = torch.full((3,), THIRD, dtype=f64, device=device, requires_grad=True)
        scalar = torch.tensor(THIRD, dtype=f64, device=device, requires_grad=True)
        narrow = torch.arange(3.0, device=device, requires_grad=True)
        loss = wide.sum(dtype=f32) + (narrow * scalar).sum() + wide.float().square().sum() + (wide * narrow).sum()
        return torch.autograd.grad(loss + narrow.add(1).prod(dtype=f64), [wide, scalar, narrow])

    torch.testing.assert_close(gradients("npu"), gradients("cpu"), check_device=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_dtype(reentrant):
    x = torch.ones(3, device="npu", requires_grad=True)
    checkpoint(lambda x: x.double().square(), x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_the_notice_goes_to_stderr_once(run_python):
    program = """
        import os, warnings, torch
        warnings.simplefilter("error")
        os.dup2(1, 2)
        x = torch.ones(1).npu()
        x.to("npu", torch.float64)
        print("before", flush=True)
        x.double(), x.double()
    """
    before, notice = run_python(program, TORCH_NPU_CHECK="off").splitlines()
    assert before == "before" and "do not support double dtype" in notice
