"""Modes, warnings, and where a finding points."""

import inspect
import warnings

import pytest
import torch

import torch_npu
from torch_npu import check


def refused_call():
    return torch_npu.npu_swiglu(torch.ones(2, 4))


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_a_finding_names_the_line_the_operator_the_argument_the_chip_and_a_remedy():
    wide = torch.ones(2, dtype=torch.float64).npu()
    with pytest.raises(RuntimeError) as raised:
        line = next_line()
        wide.repeat_interleave(2)
    (found,) = check.findings()
    assert (found.file, found.line, found.operator, found.argument) == (
        __file__,
        line,
        "aten::repeat_interleave",
        "self",
    )
    assert found.is_error and found.source
    for part in (f"{__file__}:{line}", found.operator, "'self'", "Ascend910B3", "float64", found.remedy, found.rule):
        assert part and part in str(raised.value)


def test_error_mode_raises_before_anything_is_written():
    x = torch.arange(512.0).npu().view([2] * 9)
    with pytest.raises(RuntimeError, match="8 dimensions"):
        x.transpose(0, 8).neg_()
    assert x.flatten().tolist() == list(range(512))


def test_warn_mode_runs_on_and_warns_once_for_each_line():
    x = torch.ones(2, 4)
    with check.mode("warn"), pytest.warns(UserWarning) as caught:
        for _ in range(5):
            line = next_line()
            result = torch_npu.npu_swiglu(x) + torch_npu.npu_swiglu(x)
        torch_npu.npu_swiglu(x)
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line), (__file__, line + 1)]
    assert [found.count for found in check.findings()] == [10, 1]
    torch.testing.assert_close(result, 2 * torch.nn.functional.silu(x[:, :2]))


def test_a_warning_that_a_filter_makes_an_error_raises_every_time():
    with check.mode("warn"), warnings.catch_warnings():
        warnings.simplefilter("error", check.CheckWarning)
        for _ in range(3):
            with pytest.raises(check.CheckWarning):
                refused_call()


def test_slow_and_differs_only_warn_in_error_mode():
    keys = torch.tensor([2, 1]).npu()
    with pytest.warns(check.CheckWarning) as caught:
        assert keys.argsort().tolist() == [1, 0]
        assert keys.double().dtype == torch.float32
    assert len(caught) == 2
    assert [found.kind for found in check.findings()] == ["slow", "differs"]


def test_off_finds_nothing_and_modes_nest():
    with check.mode(" OFF "):
        refused_call()
        with pytest.raises(RuntimeError, match="would refuse"), check.mode("Error"):
            refused_call()
        assert check.current_mode() == "off"
    assert check.current_mode() == "error"
    assert [found.count for found in check.findings()] == [1]


@pytest.mark.parametrize(("name", "error"), [("strict", ValueError), ("", ValueError), (None, TypeError)])
def test_an_unknown_mode(name, error):
    with pytest.raises(error, match=r"warn.*error.*off"), check.mode(name):
        pass
    assert check.current_mode() == "error"


@pytest.mark.parametrize("name", ["host-tensor", " Host-Tensor", "refused", "npu::npu_swiglu"])
def test_allow(name):
    with check.allow(name), check.allow("slow"):
        refused_call()
    assert check.findings() == []
    with check.allow("race", "npu::npu_gelu"), pytest.raises(RuntimeError, match="would refuse"):
        refused_call()


def test_allow_refuses_a_misspelt_rule():
    with pytest.raises(ValueError, match="host-tensr"), check.allow("host-tensr"):
        pass


def test_a_finding_in_backward_points_to_its_call(library):
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    x = torch.ones(3).npu().requires_grad_()
    y = x.sin()
    y.register_hook(torch.ops.npu_tests.twice)
    loss = y.sum()
    line = next_line()
    loss.backward()
    assert [(found.rule, found.file, found.line) for found in check.findings()] == [("cpu-fallback", __file__, line)]


def test_calls_through_a_library_point_to_the_users_line(tmp_path):
    library = compile("call = lambda x: x.argsort()", str(tmp_path / "site-packages" / "lib.py"), "exec")
    exec(library, names := {})
    line = next_line()
    names["call"](torch.tensor([2, 1]).npu())
    assert [(found.file, found.line) for found in check.findings()] == [(__file__, line)]


def test_the_memory_formats_that_gradients_ask_for_are_not_the_users():
    x = torch.randn(1, 4, 4, 4, 2).npu().permute(0, 4, 1, 2, 3).requires_grad_()
    pooled, indices = torch.nn.functional.max_pool3d(x, 2, return_indices=True)
    torch.nn.functional.max_unpool3d(pooled, indices, 2).sum().backward()
    assert x.grad.sum() == pooled.numel()
    assert not any(found.is_error for found in check.findings())


def test_tracing_with_fake_tensors_is_not_checked():
    with torch._subclasses.FakeTensorMode():
        assert torch.empty(2, dtype=torch.float64, device="npu").repeat_interleave(2).shape == (4,)
    assert check.findings() == []


def test_the_setting(run_python):
    program = """
        import os, warnings, torch, torch_npu
        try:
            torch.ones(1).npu()
        except ValueError as error:
            print(error)
        os.environ["TORCH_NPU_CHECK"] = " Error "
        print(torch.ones(1).npu().item(), torch_npu.check.current_mode())
    """
    assert run_python(program, TORCH_NPU_CHECK="1").splitlines() == [
        "TORCH_NPU_CHECK: expected warn, error or off, but got '1'",
        "1.0 error",
    ]
    assert run_python("import torch_npu; print(torch_npu.check.current_mode())") == "warn"
