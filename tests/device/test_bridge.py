"""The ways in which aliasing npu tensors to the engine can go wrong."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from engine_checks import ENGINE

import torch_npu


def npu(*values):
    return torch.tensor(values, device="npu")


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2) + x,
        lambda x: x + x.to("npu:1"),
        lambda x: torch.ones(2).add_(x),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.add(x, x, out=torch.empty(2)),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: F.conv1d(x.view(1, 1, 2), torch.ones(1, 1, 1)),
        lambda x: torch_npu.npu_rms_norm(x, torch.ones(2)),
    ],
)
def test_mixing_devices_raises(mix):
    with pytest.raises(RuntimeError, match=r"same device|should be the same"):
        mix(npu(0.0, 1.0))


def test_host_scalars_and_indices_are_accepted():
    x = npu(1.0, 2.0, 3.0)
    assert (torch.tensor(2.0) * x).tolist() == [2, 4, 6]
    assert (x.half() * 2.5).dtype == torch.half
    x[torch.tensor([True, False, False])] = 9
    assert x[torch.tensor([2, 0])].tolist() == [3, 9]


def test_views_share_memory():
    x = torch.zeros(2, 3, device="npu")
    x.t()[1].fill_(5)
    x.view(6).unfold(0, 2, 4).add_(1)
    assert x.tolist() == [[1, 6, 0], [0, 6, 1]]


def test_overlap_checks_see_shared_storage():
    x = torch.arange(6.0, device="npu")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    assert x.add_(x).tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize("count", [3, 31, 32, 33, 700])
def test_long_lists_keep_their_identities_and_storages(library, count):
    def inspect(written, read):
        assert all(a is b for a, b in zip(written, read[:count], strict=True))
        assert all(torch._C._is_alias_of(a, view) for a, view in zip(written, read[count:], strict=True))
        for index, tensor in enumerate(written):
            tensor.resize_(200).fill_(index)

    library.define("inspect(Tensor(a!)[] written, Tensor[] read) -> ()")
    library.impl("inspect", inspect, ENGINE.upper())
    tensors = [torch.zeros(2, device="npu") for _ in range(count)]
    views = [tensor[1:] for tensor in tensors]
    torch.ops.npu_tests.inspect(tensors, tensors + views)
    assert torch.stack(tensors)[:, -1].tolist() == torch.cat(views).tolist() == list(range(count))


def test_out_grows_and_its_views_follow():
    out = torch.empty(0, device="npu")
    view = out[:]
    assert torch.add(npu(1.0, 2.0), 1, out=out) is out
    assert out.tolist() == [2, 3] and view.untyped_storage().data_ptr() == out.data_ptr()
    assert out.resize_(2, 1000)[0, :2].tolist() == [2, 3]


@pytest.mark.cpu_engine("a bad index stops a GPU")
def test_a_failed_operator_leaves_tensors_usable_and_as_on_the_cpu():
    shapes = []
    for device in ("cpu", "npu"):
        x, out = torch.ones(3, device=device), torch.empty(0, device=device)
        with pytest.raises((IndexError, RuntimeError)):
            torch.gather(x, 0, torch.tensor([0, 7], device=device), out=out)
        assert x.device.type == out.device.type == device and out.zero_().sum().item() == 0
        shapes.append(out.shape)
    assert shapes[0] == shapes[1]


def test_a_refused_resize_changes_nothing():
    x = npu(1.0, 2.0)
    with pytest.raises(torch.OutOfMemoryError):
        x.resize_(1 << 40)
    assert x.tolist() == [1, 2]


def test_conjugate_and_negative_views():
    host = torch.randn(3, 3, dtype=torch.complex64)
    results = []
    for x in (host.clone(), host.npu()):
        target = torch.empty_like(x)
        target.conj().copy_(x)
        results.append([target, x.mH @ x, x.conj().imag.clone(), torch.linalg.solve(x, x.mH, left=False)])
    torch.testing.assert_close(results[1], results[0], check_device=False)
    assert torch.equal(host.npu().conj().cpu(), host.conj())


def test_a_tensor_that_outlives_its_memory_raises_until_it_is_regrown():
    x = torch.ones(1000, device="npu")
    x.untyped_storage().resize_(0)
    for use in (lambda: x + 1, x.cpu, x.zero_, lambda: F.logsigmoid(x)):
        with pytest.raises(RuntimeError, match="storage"):
            use()
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum().item() == 2000


def test_set_grows_a_short_storage_and_refuses_a_foreign_one():
    x = npu(1.0, 2.0)
    grown = x.new_empty(0).set_(x.untyped_storage(), 1, (100,))
    assert grown[0].item() == 2 and x.untyped_storage().nbytes() == 404
    assert grown.set_().numel() == 0 and grown.is_npu
    with pytest.raises(RuntimeError, match="device"):
        x.set_(torch.ones(2).untyped_storage())


def test_copy_on_write():
    x = npu(1.0, 2.0)
    lazy = x._lazy_clone()
    assert (lazy + 1).tolist() == [2, 3] and torch._C._is_cow_tensor(lazy)
    assert lazy.add_(lazy).tolist() == [2, 4] and x.tolist() == [1, 2]


def test_zero_tensors_and_forward_mode():
    zeros = torch._efficientzerotensor(3, device="npu")
    assert zeros.cpu().tolist() == zeros.clone().tolist() == [0, 0, 0]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(npu(2.0), npu(1.0))
        assert forward_ad.unpack_dual(dual * npu(5.0) + dual.square()).tangent.item() == 9


def test_inference_mode_and_cpu_autocast_do_not_reach_the_engine():
    x = torch.ones(1, 2, 2, device="npu")
    with torch.autocast("cpu"):
        assert F.conv1d(x, x).dtype == (x @ x).dtype == torch.float32
    with torch.inference_mode():
        doubled = x + x
        x.add_(1)
    assert doubled.is_inference() and torch.equal(doubled, x)


def test_results_that_something_else_holds_are_copied(library):
    """Also covers another library's operator, which reaches the engine through the fallback."""
    held = []
    library.define("hold(Tensor x) -> Tensor")
    library.impl("hold", lambda x: held.append(x + 1) or held[-1], ENGINE.upper())
    result = torch.ops.npu_tests.hold(npu(1.0))
    held[0].zero_()
    assert result.is_npu and result.item() == 2 and held[0].device.type == ENGINE


def test_an_alias_keeps_its_memory_alive(library):
    held = []
    library.define("keep(Tensor x) -> ()")
    library.impl("keep", held.append, ENGINE.upper())
    x = npu(1.0, 2.0)
    address = x.data_ptr()
    torch.ops.npu_tests.keep(x)
    del x
    others = [npu(9.0, 9.0) for _ in range(8)]
    assert held[0].tolist() == [1, 2] and held[0].data_ptr() == address != others[0].data_ptr()


def test_missing_operators_and_layouts_say_so():
    with pytest.raises(NotImplementedError, match=r"_cslt_compress.*npu"):
        torch._cslt_compress(npu(1.0))
    with pytest.raises(NotImplementedError, match="Mkldnn"):
        npu(1.0).to_mkldnn()


def test_observers_see_backward_and_format_casts():
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    torch_npu.npu.config.allow_internal_format = True
    with torch_npu._C._OperatorLog() as log:
        F.logsigmoid(torch_npu.npu_format_cast(x, 29)).sum().backward()
    x.detach().neg()
    for name in ("npu::_npu_format_cast", "aten::log_sigmoid_forward", "aten::log_sigmoid_backward"):
        assert log.events.index(("before", name)) < log.events.index(("after", name))
    assert ("before", "aten::neg") not in log.events


def test_an_observer_can_refuse_before_anything_is_written():
    x = npu(1.0)
    with torch_npu._C._OperatorLog(refuse="aten::add_"), pytest.raises(RuntimeError, match="refused"):
        x.add_(1)
    assert x.item() == 1


def test_cpu_operators_are_left_alone():
    assert torch.ops.aten.log_sigmoid_forward(torch.ones(3))[1].shape == (3,)
    with pytest.raises(NotImplementedError):
        torch.batch_norm_stats(torch.ones(2, 3), 1e-5)


def test_recycled_aliases_carry_nothing_over():
    z = torch.randn(2, 2, dtype=torch.complex64)
    calls = [lambda x: x.mH @ x, lambda x: x @ x, lambda x: x.real.int() + 1, lambda x: x.abs().half()[1, 1] * 0.5]
    for inference in (False, True, False):
        for call in calls + calls[::-1]:
            with torch.inference_mode(inference):
                torch.testing.assert_close(call(z.npu()).cpu(), call(z))
