"""npu_scatter_nd_update, scatter_update and their in-place forms."""

import random

import pytest
import torch
from op_checks import LAYOUTS, arrange, assert_identical, each_dtype, normal, rejected_by, run, to_device
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu

SHAPE = (4, 3, 6, 5)
DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool]
ND = torch_npu.npu_scatter_nd_update, torch_npu.npu_scatter_nd_update_
ALONG = torch_npu.scatter_update, torch_npu.scatter_update_


def values(shape, dtype=torch.float32):
    return torch.randint(0, 3, shape).to(dtype)


def updated_nd(data, indices, updates):
    data = data.clone()
    for point, update in zip(indices.flatten(0, -2).tolist(), updates.flatten(0, indices.dim() - 2), strict=True):
        if point[0] >= 0:
            data[tuple(point)] = update
    return data


def updated_along(data, indices, updates, axis):
    data = data.clone()
    places = indices.tolist() if indices.dim() == 2 else enumerate(indices.flatten().tolist())
    for (batch, start), update in zip(places, updates, strict=True):
        data[batch : batch + 1].narrow(axis, start, updates.shape[axis]).copy_(update)
    return data


def check(forms, reference, data, *args):
    functional, in_place = forms
    expected = reference(data.cpu(), *args)
    assert_identical(run(functional, data, *args), expected)
    target = data.npu()
    assert in_place(target, *to_device(args)) is target
    assert_identical(target, expected)


@each_dtype(dtypes=DTYPES)
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_points_of_each_depth(dtype, depth):
    indices = torch.tensor([[[3, 2, 5, 4], [0, 0, 0, 0]], [[-1, 0, 0, 0], [1, 2, 0, 3]]])[..., :depth]
    check(ND, updated_nd, values(SHAPE, dtype), indices, values((2, 2, *SHAPE[depth:]), dtype))


@each_dtype(dtypes=DTYPES)
@pytest.mark.parametrize("axis", [1, 2, 3, -1, -2])
@pytest.mark.parametrize("indices", [[1, 0, 1, 1], [0, 1], 1, [[3, 0], [0, 1]]], ids=str)
def test_runs_along_each_axis(dtype, axis, indices):
    indices = torch.tensor(indices, dtype=torch.int32)
    shape = [len(indices) if indices.dim() else 1, *SHAPE[1:]]
    shape[axis] = 2
    check(ALONG, updated_along, values(SHAPE, dtype), indices, values(shape, dtype), axis)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "expanded"])
def test_strided_tensors(layout):
    data = arrange(normal(SHAPE), layout)
    check(ND, updated_nd, data, torch.tensor([[1, 3], [2, 0]]).t(), normal((5, 6, 2)).permute(2, 1, 0))
    check(ALONG, updated_along, data, torch.tensor([4, 0, 2, 1]), normal((4, 2, 3, 5)).transpose(1, 2), 2)
    assert data._base.isnan().sum() == data._base.numel() - data.numel()


@pytest.mark.parametrize("rank", [2, 6])
def test_the_later_of_two_writes_wins_whatever_the_strides(rank):
    shape = (3, *[2] * (rank - 1))
    check(ND, updated_nd, arrange(normal(shape), "reversed_dims"), torch.randint(3, (40, 1)), normal((40, *shape[1:])))


@pytest.mark.parametrize(
    ("forms", "args"),
    [(ND, (torch.tensor([[2, 0]]), torch.ones(1, 6, 5))), (ALONG, (torch.tensor([4]), torch.ones(1, 3, 2, 5), 2))],
)
def test_tracing_records_the_functional_form(forms, args):
    functional, in_place = forms
    data, args = normal(SHAPE).npu(), to_device(args)
    expected = torch.cat([data[:1], functional(data[1:], *args)])

    def program(cache, indices, updates):
        in_place(cache[1:], indices, updates, *args[2:])
        return cache * 2

    graph = make_fx(torch.func.functionalize(program))(data.clone(), *args[:2])
    assert {node.target for node in graph.graph.nodes} & {form.default for form in forms} == {functional.default}
    assert_identical(graph(data, *args[:2]), expected * 2)
    assert_identical(data, expected)


def test_nothing_to_write():
    check(ND, updated_nd, normal(SHAPE), torch.zeros(0, 2, dtype=torch.int64), normal((0, 6, 5)))
    check(ALONG, updated_along, normal(SHAPE), torch.tensor([0, 1]), normal((2, 3, 0, 5)), 2)


@pytest.mark.parametrize(
    ("forms", "args", "message"),
    [
        (ND, (torch.ones(1, 1), torch.ones(1, 3, 6, 5)), "int32 or int64"),
        (ND, (torch.tensor([[0] * 5]), torch.ones(1)), "1 to 4 coordinates"),
        (ND, (torch.tensor(0), torch.ones(1)), "1 to 4 coordinates"),
        (ND, (torch.tensor([[0, 0]]), torch.ones(1, 5, 6)), "updates to have shape"),
        (ND, (torch.tensor([[0, 0]]), torch.ones(1, 6, 5).half()), "updates to be Float"),
        *((ALONG, (torch.tensor([0]), torch.ones(1, 3, 6, 5), axis), "axis") for axis in (0, -4, 4)),
        (ALONG, (torch.tensor([0]), torch.ones(1, 3, 6), 2), "updates to have 4 dimensions"),
        (ALONG, (torch.tensor([0, 0]), torch.ones(1, 3, 1, 5), 2), "updates to have shape"),
        (ALONG, (torch.tensor([0]), torch.ones(1, 3, 7, 5), 2), "updates to fit"),
        (ALONG, (torch.tensor([[0, 0, 0]]), torch.ones(1, 3, 1, 5), 2), "indices to have shape"),
    ],
)
def test_bad_arguments(forms, args, message):
    for form in forms:
        with rejected_by(f"{form.__name__}: .*{message}"):
            run(form, torch.ones(SHAPE), *args)


def test_fuzzed_indices_are_written_or_refused_whole():
    draw = random.Random(0)
    for _ in range(200):
        points = [draw.choices([*range(4), *range(-1, 6), 2**32, 2**63 - 1, -(2**63)], k=2) for _ in range(2)]
        indices, data = torch.tensor(points), normal(SHAPE)
        fit_nd = all(i < 0 or (i < 4 and 0 <= j < 3) for i, j in points)
        fit_along = all(0 <= i < 4 and 0 <= j <= 4 for i, j in points)
        for fits, forms, reference, args in [
            (fit_nd, ND, updated_nd, (indices, normal((2, 6, 5)))),
            (fit_along, ALONG, updated_along, (indices, normal((2, 3, 2, 5)), 2)),
        ]:
            if fits:
                check(forms, reference, data, *args)
                continue
            target = data.npu()
            with pytest.raises(IndexError, match="an element of indices"):
                forms[1](target, *to_device(args))
            assert_identical(target, data)
