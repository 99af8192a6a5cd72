"""The default backend against eager fp64 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compiled_runs import FUSED, assert_matches_fp64, crossings, leaf, moved, whole, with_gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_npu

fusing = pytest.mark.cpu_engine("the others run operator by operator")


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias)) * x.sum(-1, keepdim=True)


def test_training_with_dynamic_sizes_compiles_once():
    compiled = whole(layer, dynamic=True)
    assert_matches_fp64(compiled, layer, leaf(5, 7), leaf(11, 7), leaf(11))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_fp64(compiled, layer, leaf(37, 19), leaf(3, 19), leaf(3))


def test_strided_empty_and_integer_inputs_on_another_device_and_stream():
    def function(x, empty, index):
        made = torch.arange(x.shape[1], device=x.device)
        return (x + made)[index], x.t().argmax(), empty.sum(0) + 1, torch.cat([x, -x], -1), (made * 49.0 / 49).floor()

    arguments = torch.randn(13, 5).t(), torch.randn(0, 3), torch.tensor([4, -1, 0])
    with torch.npu.stream(torch.npu.Stream(1)), torch.npu.device(1):
        assert_matches_fp64(whole(function), function, *arguments, device="npu:1")
    compiled, on_second = whole(function), moved(arguments, "npu:1")
    assert torch.npu.current_device() == 0 and {x.device.index for x in compiled(*on_second)} == {1}


def test_mutation_and_aliasing():
    def function(x, cache, position):
        x[1:].mul_(2)
        cache.index_copy_(0, position, x[:1])
        return x.t(), cache.sum()

    arguments = torch.randn(3, 5), torch.zeros(4, 5), torch.tensor([2])
    ours = moved(arguments, "npu")
    view, total = whole(function)(*ours)
    assert_close(moved((view, total), "cpu"), function(*arguments))
    assert_close(moved(ours, "cpu"), arguments)
    assert view.data_ptr() == ours[0].data_ptr() and ours[0]._version > 0


def test_host_tensors_beside_device_ones():
    def function(x, scale, host):
        return (x * scale + (host + 1).to(x.device)).cpu() - host, x.double()

    x, scale, host = torch.randn(6), torch.tensor(3.0), torch.randn(6)
    result, doubled = whole(function)(x.npu(), scale, host)
    assert_close(result, function(x, scale, host)[0])
    assert_close(doubled, x.npu().double())  # fp32, as on the chip


@pytest.mark.cpu_engine("on a GPU it is a device-side assertion")
def test_an_index_out_of_range_raises():
    with pytest.raises((RuntimeError, IndexError), match=r"out of (bounds|range)"):
        whole(lambda x, index: x[index] + 1)(torch.ones(3).npu(), torch.tensor([0, 3]).npu())
        torch.npu.synchronize()


def attention_block(x, weight, gamma):
    rms_norm = (
        (lambda x, g: torch_npu.npu_rms_norm(x, g)[0]) if x.is_npu else lambda x, g: F.rms_norm(x, g.shape, g, 1e-6)
    )
    query, key, value = F.linear(rms_norm(x, gamma), weight).unflatten(-1, (4, 16)).transpose(1, 2).split([2, 1, 1], 1)
    return x + F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(
        1, 2
    ).flatten(2)


@fusing
def test_half_precision_products_attention_and_ascend_operators_stay_ours():
    arguments = [x.detach().bfloat16().requires_grad_() for x in (leaf(2, 9, 32), leaf(64, 32) / 6, leaf(32))]
    compiled = whole(attention_block)
    assert_matches_fp64(compiled, attention_block, *arguments, tolerance=3e-2)
    seen = crossings(with_gradients, compiled, *moved(arguments, "npu"))
    assert {"aten::mm", "npu::npu_rms_norm", "npu::_npu_attention", "npu::_npu_attention_backward"} <= set(seen)
    assert any(name.startswith(FUSED) for name in seen)


def test_convolution_and_batch_norm_with_channels_last_input():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    ours, x = copy.deepcopy(network).npu(), torch.randn(2, 6, 7, 3).permute(0, 3, 1, 2)
    whole(ours)(x.npu())[:, :, 1].square().sum().backward()
    network.double()(x.double())[:, :, 1].square().sum().backward()
    assert_close(ours[0].weight.grad.cpu(), network[0].weight.grad.float(), rtol=1e-4, atol=1e-4)
    assert_close(ours[1].running_var.cpu(), network[1].running_var.float())


def test_a_private_format_is_read_and_written():
    def function(x, weight):
        product = x @ weight
        weight.add_(1)
        return product

    torch.npu.config.allow_internal_format = True
    x, weight = torch.randint(-3, 4, (5, 33)).half(), torch.randint(-3, 4, (33, 17)).half()
    blocked = torch_npu.npu_format_cast(weight.npu(), 29)
    assert_close(whole(function)(x.npu(), blocked).cpu(), (x.float() @ weight.float()).half())
    assert torch_npu.get_npu_format(blocked) == 29 and torch.equal(blocked.cpu(), weight + 1)


def test_autocast_outside_and_inside():
    def inside(x):
        with torch.npu.amp.autocast():
            return checkpoint(torch.mm, x, x, use_reentrant=False)

    x, outside = torch.randint(-3, 4, (4, 4)).float().npu(), whole(lambda x: x @ x)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("npu", dtype):
            assert_close(outside(x), (x @ x).to(dtype))
    assert_close(outside(x), x @ x)
    assert_close(whole(inside)(x), (x @ x).half())
    assert not torch.is_autocast_enabled("npu")


@pytest.mark.parametrize("has_compiler", [True, False])
def test_random_numbers_are_eager_modes_also_when_recomputed(has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr("torch_npu._compile.backend._has_compiler", lambda: False)

    def function(x):
        return checkpoint(lambda x: F.dropout(x * x, 0.5) * x, x, use_reentrant=False) + torch.rand_like(x)

    def two_draws(function):
        torch.manual_seed(3)
        host = torch.get_rng_state()
        results = [with_gradients(function, x) for _ in range(2)]
        assert torch.equal(torch.get_rng_state(), host) and not torch.equal(results[0][0], results[1][0])
        return results, torch.npu.get_rng_state()

    x = leaf(67, device="npu")
    expected = two_draws(function)
    for backend in ("inductor", "aot_eager"):
        assert_close(two_draws(whole(function, backend=backend)), expected)


def test_a_compiled_optimizer():
    def train(device, dtype, wrap):
        torch.manual_seed(0)
        parameters = [leaf(5, 3, device=device, dtype=dtype), leaf(7, device=device, dtype=dtype)]
        optimizer = torch.optim.AdamW(parameters, lr=0.1)
        step = wrap(lambda: optimizer.step())
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            step()
        return moved(parameters, "cpu", torch.float32)

    assert_close(train("npu", torch.float32, torch.compile), train("cpu", torch.float64, lambda step: step))


def test_control_flow_and_sizes_that_depend_on_data():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x[x > 0] * 2

    compiled = whole(function)
    for x in (torch.tensor([1.0, 2, -1]), torch.tensor([1.0, -2, -1])):
        assert_close(moved(compiled(x.npu()), "cpu"), (x.sin() if x.sum() > 0 else x.cos(), x[x > 0] * 2))


@fusing
def test_results_and_saved_activations_are_accounted():
    size = 1 << 20
    x = leaf(512, 512, device="npu")
    compiled = whole(lambda x: ((x @ x).sin() @ x).sum())
    compiled(x)
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    loss = compiled(x)
    assert torch.npu.memory_allocated() - before == 2 * size + 512  # both sides of the sine, and the loss
    assert torch.npu.max_memory_allocated() - before == 3 * size + 512
    del loss
    assert torch.npu.memory_allocated() == before


def test_results_whose_shapes_depend_on_the_device():
    def function(weight, index, offsets):
        bags = [F.embedding_bag(index, weight, offsets, mode=mode) for mode in ("sum", "mean")]
        return bags, F.cross_entropy(F.embedding(index, weight, padding_idx=2), index % 3, ignore_index=1)

    assert_matches_fp64(whole(function), function, leaf(4, 3), torch.tensor([0, 2, 1, 1, 3]), torch.tensor([0, 2]))


@fusing
def test_a_graph_whose_backward_cannot_be_traced_runs_unfused(library):
    def refuse(context, gradient):
        raise NotImplementedError("no gradient")

    library.define("forward_only(Tensor x) -> Tensor")
    library.impl("forward_only", lambda x: x + 1, "CompositeExplicitAutograd")
    torch.library.register_autograd("npu_tests::forward_only", refuse, lib=library)
    x = leaf(3, device="npu")
    with pytest.warns(UserWarning, match="unfused, since it cannot be traced: no gradient"):
        assert_close(whole(lambda x: torch.ops.npu_tests.forward_only(x) * 2)(x), (x + 1) * 2)
