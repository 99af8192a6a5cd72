"""On this engine, operators give what they give on CPU tensors, but for the values."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from op_checks import map_tensors, to_device
from test_definitions import SAMPLES, find, outcome, signatures

import torch_npu

LARGE = 2**26  # elements: more than any operator is given on the host


def public(name):
    return find(name.replace("_npu_aten::", "aten::"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SAMPLES)
def test_our_operators(name, dtype):
    for args in SAMPLES[name](dtype):
        expected = signatures(outcome(find(name), args))
        assert signatures(outcome(public(name), args, "npu")) == expected
        assert signatures(outcome(public(name), args, "npu")) == expected, "from the cache"


def gradients(function, args, device):
    *args, keywords = args if isinstance(args[-1], dict) else (*args, {})
    leaves = []

    def as_leaf(tensor):
        if tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
        return tensor

    args = map_tensors(as_leaf, to_device(map_tensors(torch.clone, args), device))
    results = function(*args, **{name: to_device(value, device) for name, value in keywords.items()})
    first = results[0] if isinstance(results, tuple | list) else results
    return signatures(torch.autograd.grad(first.sum(), leaves, allow_unused=True))


@pytest.mark.parametrize(
    "name", sorted(SAMPLES.keys() & {op["name"] for op in torch_npu._C._operators() if op["gradient"]})
)
def test_their_gradients(name):
    for args in SAMPLES[name](torch.float32):
        try:
            expected = gradients(find(name), args, "cpu")
        except (RuntimeError, NotImplementedError) as refusal:  # some options have no gradient
            with pytest.raises(type(refusal)):
                gradients(public(name), args, "npu")
        else:
            assert gradients(public(name), args, "npu") == expected


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, {"lr": torch.tensor(0.1)}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_fused_optimizers(kind, options):
    weight = torch.nn.Parameter(torch.empty(LARGE, device="npu"))
    optimizer = kind([weight], fused=True, **options)
    for _ in range(2):
        weight.square().sum().backward()
        optimizer.step()
    assert weight.shape in [state.shape for state in optimizer.state[weight].values()]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, x.new_ones(4), x.new_zeros(4).int(), 1, 0, 255),
        lambda x: torch._masked_softmax(x, x > 0, 1, 2),
        lambda x: torch.logcumsumexp(x, 1),
        lambda x: torch._standard_gamma(x.exp()),
        lambda x: x * F.multi_margin_loss(x, x.new_zeros(len(x), dtype=torch.long)),
    ],
)
def test_operators_that_pytorch_has_no_meta_kernel_for(function):
    x = torch.empty(LARGE // 4, 4, device="npu", requires_grad=True)
    y = function(x)
    y.sum().backward()
    assert signatures([y, x.grad]) == signatures([x, x])


def test_the_cpu_gives_the_shapes_of_the_rest():
    x = torch.randn(7, 5)
    assert signatures(torch.geqrf(x.npu())) == signatures(torch.geqrf(x))
    assert signatures(torch.histogram(x.npu(), 9)) == signatures(torch.histogram(x, 9))
    with pytest.raises(NotImplementedError, match="geqrf"):
        torch.geqrf(torch.empty(LARGE, 2, device="npu"))


@pytest.mark.parametrize("rows", [3, LARGE])
def test_bad_shapes_are_refused(rows):
    x = torch.empty(rows, 4, device="npu")
    for _ in range(2):
        with pytest.raises(RuntimeError):
            x @ x
        with pytest.raises(RuntimeError, match="npu_rms_norm"):
            torch_npu.npu_rms_norm(x, x.new_empty(5))
        with pytest.raises(IndexError, match="shape of the mask"):
            x[x.new_empty(5, dtype=torch.bool)]


def test_the_cache_tells_calls_apart():
    x = torch.empty(2, 3, 4, 5, dtype=torch.int32, device="npu")
    assert [(x + number).dtype for number in (1, 1.0, True)] == [torch.int32, torch.float32, torch.int32]
    assert x.transpose(0, 1).contiguous().transpose(0, 1).neg().stride() == (20, 40, 5, 1)
    assert x.neg().is_contiguous()
    assert x.div(x).dtype == torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert x.div(x).dtype == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_sparse_and_nested_tensors_are_refused():
    with pytest.raises(NotImplementedError, match="meta engine"):
        torch.eye(3, device="npu").to_sparse()
    with pytest.raises(NotImplementedError, match="meta engine"):
        torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], device="npu").relu()


def test_the_checker_sees_refusals_and_races():
    x = torch.empty(LARGE, device="npu")
    with torch_npu.check.mode("error"):
        with pytest.raises(RuntimeError, match="would refuse"):
            x.view(*[2] * 9, -1).cumsum(0)
        x.mul_(2)
        with torch.npu.stream(torch.npu.Stream()), pytest.raises(RuntimeError, match="would race"):
            x.sum()


def test_limits_that_shapes_do_not_show_are_checked_at_full_size():
    query = torch.empty(8, 32, 4096, 128, dtype=torch.half, device="npu")
    mask = query.new_ones(2048, 2048, dtype=torch.bool).triu(1)

    def attend(**options):
        return torch_npu.npu_fused_infer_attention_score(
            query, query, query, num_heads=32, input_layout="BNSD", sparse_mode=3, **options
        )[0]

    assert attend(atten_mask=mask).shape == query.shape
    with pytest.raises(RuntimeError, match=r"shape \[2048, 2048\]"):
        attend(atten_mask=mask[:1024])
    with pytest.raises(RuntimeError, match="lengths from 0 to 4096"):
        attend(atten_mask=mask, actual_seq_lengths_kv=[4097])

    x, weights = query.view(-1, 128), query.new_empty(2, 128, 128)
    for ends, refused in [([5, len(x)], False), ([5, 4], True), ([6, len(x)], False)]:
        with pytest.raises(RuntimeError, match="group_list") if refused else contextlib.nullcontext():
            torch_npu.npu_grouped_matmul(
                [x], [weights], group_list=torch.tensor(ends).npu(), split_item=2, group_type=0
            )
