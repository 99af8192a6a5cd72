"""The products that are fused with a collective, against float64 in one process.

Every rank draws all ranks' operands from the same seed, and passes its own.
"""

import itertools

import pytest
import torch
import torch.distributed as dist

import torch_npu
from torch_npu import check

SIZES = pytest.mark.parametrize("size", [2, 4])
HALVES = (torch.float16, torch.bfloat16)
K = 259
ALL_REDUCE, ALL_GATHER, SCATTER = "npu_mm_all_reduce_base", "npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"
DISPATCH, COMBINE = "npu_alltoallv_gmm", "npu_gmm_alltoallv"


def comm_name(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def draw(*shape, dtype):
    if dtype in (torch.int8, torch.int32):
        return torch.randint(-128, 128, shape).to(dtype)
    return torch.randn(shape).to(dtype)


def scales(*shape, dtype=torch.float32):
    """They have 8 bits, so every dtype and the packed form hold them."""
    return (torch.randint(128, 256, shape) / 2**15).to(dtype)


def packed(scale):
    return torch_npu.npu_trans_quant_param(scale.float().npu()).cpu()


def dense(host):
    return host.npu()


def stepped(host):
    return torch.stack([torch.full_like(host, 99), host], -1).npu()[..., 1]


def by_columns(host):
    return host.mT.contiguous().npu().mT if host.dim() > 1 else host.npu()


def blocked(host):
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(host.npu(), 29) if host.dim() == 2 and host.shape[0] == K else host.npu()


def mapped(function, arguments):
    return {name: function(value) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


def signature(results):
    results = results if isinstance(results, tuple) else [results]
    return [None if result is None else (result.shape, result.dtype) for result in results]


def call(name, place=dense, **arguments):
    """Also holds the meta kernel and the plain definition to the kernel, and sees that the inputs survive."""
    operator, arguments = getattr(torch.ops.npu, name).default, {"hcom": comm_name()} | arguments
    placed = mapped(place, arguments)
    results = getattr(torch_npu, name)(**placed)
    for key, value in placed.items():
        assert not isinstance(value, torch.Tensor) or torch.equal(value.cpu(), arguments[key]), key
    shapes = operator(**mapped(lambda tensor: tensor.to("meta"), arguments) | {"hcom": "none"})
    with check.allow("refused"):
        plain = operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, **arguments)
    assert signature(shapes) == signature(results) == signature(plain)
    for ours, theirs in zip(
        *([each] if isinstance(each, torch.Tensor) else each for each in (results, plain)), strict=True
    ):
        if ours is not None and ours.numel() > 0:
            assert ours.is_npu and ours.is_contiguous()
            error = (ours.cpu().double() - theirs.double()).abs().max()
            eps = max(torch.finfo(ours.dtype).eps, 1e-6) if ours.is_floating_point() else 0
            assert error <= 4 * eps * theirs.double().abs().max()
    return results


def assert_sum(actual, terms, dtype, roundings=2):
    """`actual` is the sum of `terms` over their first dimension, if each went through so many roundings to `dtype`."""
    assert (actual.dtype, actual.shape) == (dtype, terms.shape[1:])
    if actual.numel() > 0:
        # The second part is for the float32 sums, whose terms cancel.
        allowed = roundings * torch.finfo(dtype).eps / 2 * terms.abs().sum(0) + 1e-6 * terms.abs().max()
        assert ((actual.cpu().double() - terms.sum(0)).abs() <= allowed).all(), (actual, terms.sum(0))


def assert_rounded(actual, exact, dtype):
    assert_sum(actual, exact[None], dtype, roundings=1)


def _floating(rank, size):
    cases = [(dtype, dense, (3, K, 19)) for dtype in (*HALVES, torch.float32, torch.float64)]
    cases += [(torch.half, place, (11, K, 35)) for place in (stepped, by_columns, blocked)]
    cases += [(torch.bfloat16, dense, shape) for shape in [(1, K, 1), (0, K, 5), (3, 0, 5), (3, K, 0)]]
    for (dtype, place, (m, k, n)), has_bias in itertools.product(cases, (False, True)):
        x1, x2 = draw(size, size * m, k, dtype=dtype), draw(size, k, n, dtype=dtype)
        bias, x3 = draw(size, n, dtype=dtype) * has_bias, draw(size, size, m, n, dtype=dtype)
        own = {"x2": x2[rank], "bias": bias[rank] if has_bias else None}
        terms = x1.double() @ x2.double() + bias.double()[:, None]
        with check.allow("collective-product-dtype", "collective-product-transposed"):
            assert_sum(call(ALL_REDUCE, place, x1=x1[rank], **own), terms, dtype)
            out = call(ALL_REDUCE, place, x1=x1[rank].view(size, m, k), x3=x3[rank], **own)
            assert_sum(out, torch.cat([terms.view(size, size, m, n), x3.double()]), dtype, roundings=3)

            out = call(SCATTER, place, input=x1[rank], world_size=size, **own)
            assert_sum(out, terms[:, rank * m : (rank + 1) * m], dtype)

            rows = x1[:, :m].flatten(0, 1)
            out, gathered = call(ALL_GATHER, place, input=x1[rank, :m], world_size=size, gather_output=has_bias, **own)
            assert_rounded(out, rows.double() @ x2[rank].double() + bias[rank].double(), dtype)
            assert torch.equal(gathered.cpu(), rows if has_bias else rows.new_empty(0))


@SIZES
def test_floating_products(ranks, size):
    ranks.run(size, _floating)


def _weight_only(rank, size):
    forms = [(0, (1,)), (0, (19,)), (0, (1, 19)), (32, (9, 19)), (96, (3, 19))]
    for (group, shape), (dtype, place, full) in itertools.product(
        forms, [(torch.half, dense, False), (torch.bfloat16, stepped, True), (torch.half, by_columns, True)]
    ):
        x1, x2 = draw(size, 2, 3, K, dtype=dtype), draw(size, K, 19, dtype=torch.int8)
        scale, offset = scales(size, *shape, dtype=dtype), draw(size, *shape, dtype=dtype) * full
        bias = draw(size, 19, dtype=dtype) * full

        def each_row(values, group=group):
            return values.double().repeat_interleave(group, 1)[:, :K] if group else values.double().view(size, 1, -1)

        weight = (x2.double() + each_row(offset)) * each_row(scale)
        terms = x1.double() @ weight[:, None] + bias.double()[:, None, None]
        rest = {"antiquant_offset": offset[rank], "bias": bias[rank]} if full else {}
        rest |= {"antiquant_scale": scale[rank], "antiquant_group_size": group}
        assert_sum(call(ALL_REDUCE, place, x1=x1[rank], x2=x2[rank], **rest), terms, dtype)


@SIZES
def test_all_reduce_with_an_int8_weight(ranks, size):
    ranks.run(size, _weight_only)


def _int8_all_reduce(rank, size):
    forms = [(packed, False, torch.half), (torch.Tensor.float, True, torch.half)]
    forms += [(torch.Tensor.bfloat16, per_token, torch.bfloat16) for per_token in (False, True)]
    for (encode, per_token, dtype), (shape, m, place) in itertools.product(
        forms, [((1,), 3, dense), ((19,), 5, stepped), ((1, 19), 1, by_columns), ((19,), 0, dense)]
    ):
        x1, x2 = draw(size, 2, m, K, dtype=torch.int8), draw(size, K, 19, dtype=torch.int8)
        scale, bias = scales(size, *shape), draw(size, 19, dtype=torch.int32) * 500
        row_scale, x3 = scales(size, 2 * m) if per_token else torch.ones(size, 2 * m), draw(size, 2, m, 19, dtype=dtype)
        terms = (x1.double() @ x2.double()[:, None] + bias[:, None, None]) * scale.view(size, 1, 1, -1)
        terms *= row_scale.view(size, 2, m, 1)
        rest = {"dequant_scale": encode(scale[rank]), "pertoken_scale": row_scale[rank] if per_token else None}
        out = call(ALL_REDUCE, place, x1=x1[rank], x2=x2[rank], bias=bias[rank], x3=x3[rank], **rest)
        assert_sum(out, torch.cat([terms, x3.double()]), dtype, roundings=3)

    # Each term is exact, and the steps are powers of two, so both roundings to int8 are too. Both also saturate.
    x1, x2 = torch.randint(-3, 4, (size, 7, 9)).char(), torch.randint(-3, 4, (size, 9, 6)).char()
    first, second = torch.tensor([4, 2, 1, 1 / 16, 2, 1]), torch.tensor([2, 8, 1 / 8, 1, 2, 4])
    steps = (x1.double() @ x2.double() / first).round().clamp(-128, 127).sum(0)
    expected = (steps * first / second).round().clamp(-128, 127) * second
    for shape in [(6,), (1, 6)]:
        rest = {"comm_quant_scale_1": first.half().view(shape), "comm_quant_scale_2": second.half().view(shape)}
        out = call(ALL_REDUCE, x1=x1[rank], x2=x2[rank], dequant_scale=packed(torch.ones(1)), **rest)
        assert torch.equal(out.cpu(), expected.half())


@SIZES
def test_all_reduce_of_int8_operands(ranks, size):
    ranks.run(size, _int8_all_reduce)


def _int8_sharded(rank, size):
    forms = [(torch.clone, None, torch.bfloat16), (torch.clone, torch.half, torch.half)]
    forms += [(packed, None, torch.half), (packed, torch.bfloat16, torch.half)]
    for (encode, asked, dtype), (m, per_token, place) in itertools.product(
        forms, [(3, False, dense), (5, True, stepped), (1, True, blocked), (0, True, dense)]
    ):
        x1, x2 = draw(size, size * m, K, dtype=torch.int8), draw(size, K, 19, dtype=torch.int8)
        scale, bias = scales(size, 1, 19), draw(size, 1, 19, dtype=torch.int32) * 500
        row_scale = scales(size, size * m, 1) if per_token else torch.ones(size, size * m, 1)
        own = {"x2": x2[rank], "x2_scale": encode(scale[rank]), "bias": bias[rank, 0], "output_dtype": asked}
        own |= {"world_size": size, "comm_mode": "aiv"}

        out = call(SCATTER, place, input=x1[rank], x1_scale=row_scale[rank] if per_token else None, **own)
        terms = (x1.double() @ x2.double() + bias) * scale * row_scale
        assert_sum(out, terms[:, rank * m : (rank + 1) * m], dtype)

        out, rows = call(ALL_GATHER, place, input=x1[rank], x1_scale=row_scale[rank] if per_token else None, **own)
        assert torch.equal(rows.cpu(), x1.flatten(0, 1))
        exact = (x1.double() @ x2[rank].double() + bias[rank]) * scale[rank] * row_scale
        assert_rounded(out, exact.flatten(0, 1), dtype)


@SIZES
def test_gather_and_scatter_of_int8_operands(ranks, size):
    ranks.run(size, _int8_sharded)


def _experts(rank, size):
    cases = [(torch.half, dense, 3, 4), (torch.bfloat16, stepped, 2, 12), (torch.float32, by_columns, 1, 3)]
    for (dtype, place, experts, most), turned in itertools.product([*cases, (torch.half, dense, 2, 1)], (False, True)):
        counts = torch.randint(0, most, (size, size, experts))  # from a rank, to a rank, for its expert
        if turned:
            counts[0], counts[:, -1] = 0, 0
        tokens = {key: draw(counts[key], 21, dtype=dtype) for key in itertools.product(*map(range, counts.shape))}
        weight = draw(size, experts, 21, 13, dtype=dtype)
        products = {key: rows.double() @ weight[key[1:]].double() for key, rows in tokens.items()}
        mine = [(rank, to, expert) for to in range(size) for expert in range(experts)]
        hosted = [(source, rank, expert) for expert in range(experts) for source in range(size)]

        def joined(parts, keys):
            return torch.cat([parts[key] for key in keys])

        out_counts, in_counts = counts[rank].flatten().tolist(), counts[:, rank].flatten().tolist()
        mm_x, mm_weight = draw(size, 5, 7, dtype=dtype)[rank], draw(7, 9, dtype=dtype)
        own = {"gmm_weight": weight[rank].mT if turned else weight[rank], "trans_gmm_weight": turned}
        if experts > 1:
            own |= {"mm_x": mm_x, "mm_weight": mm_weight if turned else mm_weight.t(), "trans_mm_weight": not turned}
        own |= {"ep_world_size": size, "place": place}
        with check.allow("other-chip"):
            ways = {"send_counts": out_counts, "recv_counts": in_counts, "permute_out_flag": not turned}
            out, shared, permuted = call(DISPATCH, gmm_x=joined(tokens, mine), **ways, **own)
            ways = {"send_counts": in_counts, "recv_counts": out_counts}
            returned, shared_again = call(COMBINE, gmm_x=joined(tokens, hosted), **ways, **own)
        assert_rounded(out, joined(products, hosted), dtype)
        assert_rounded(returned, joined(products, mine), dtype)
        assert permuted is None if turned else torch.equal(permuted.cpu(), joined(tokens, hosted))
        for result in (shared, shared_again):
            if experts > 1:
                assert_rounded(result, mm_x.double() @ mm_weight.double(), dtype)
            else:
                assert result is None


@SIZES
def test_expert_products(ranks, size):
    ranks.run(size, _experts)


def _disagreeing_experts(rank, size):
    def ones(*shape):
        return torch.ones(shape).half().npu()

    for name in (DISPATCH, COMBINE):
        for experts, width, receives, message in [
            (2, 4, [1, 1, 1, 5], r"recv_counts\[3\] of rank 1 to be 1, like send_counts\[3\] of rank 1, but got 5"),
            (2, 4, [2, 0, 1, 1], r"recv_counts\[0\] of rank 1 to be 1, like send_counts\[2\] of rank 0, but got 2"),
            (3, 4, [1] * 6, "rank 1 has 3 experts"),
            (2, 5, [1] * 4, "rank 1 has 2 experts and sends rows of 5"),
        ]:
            experts, width, receives = (experts, width, receives) if rank == 1 else (2, 4, [1] * 4)
            operands, sends = (ones(2 * experts, width), ones(experts, width, width)), [1] * 2 * experts
            with pytest.raises(RuntimeError, match=f"{name}.*{message}"):
                getattr(torch_npu, name)(*operands, comm_name(), size, sends, receives)
    dist.all_reduce(total := ones(1))
    assert total.item() == size


def test_every_rank_hears_of_counts_that_disagree_with_checks_off(ranks):
    ranks.run(2, _disagreeing_experts, mode="off")


def _subgroup(rank, size):
    group, _ = dist.new_subgroups(2)
    earlier = torch.full((1000,), float(rank)).npu()
    work = dist.all_reduce(earlier, group=group, async_op=True)
    x1 = torch.full((2, 3), float(rank)).half().npu().requires_grad_()
    out = torch_npu.npu_mm_all_reduce_base(x1, torch.ones(3, 1).half().npu(), comm_name(group))
    work.wait()
    with pytest.raises(RuntimeError, match=f"derivative for npu::{ALL_REDUCE} is not implemented"):
        out.sum().backward()
    return earlier[-1].item(), out[-1].item()


def test_a_subgroup_with_a_collective_in_flight_and_no_gradient(ranks):
    assert ranks.run(4, _subgroup) == [(1, 3), (1, 3), (5, 15), (5, 15)]


def good_calls(size):
    def ones(*shape, dtype=torch.half):
        return torch.ones(shape, dtype=dtype)

    floats = {"x2": ones(64, 3), "bias": ones(3)}
    integers = {"x2": ones(64, 3).char(), "bias": ones(3).int()}
    weight_only = {"x2": ones(64, 3).char(), "antiquant_scale": ones(2, 3), "antiquant_offset": ones(2, 3)}
    quantized = {"dequant_scale": ones(3).float(), "pertoken_scale": ones(4).float(), "x3": ones(4, 3)}
    quantized |= {"comm_quant_scale_1": ones(3), "comm_quant_scale_2": ones(3)}
    scaled = {"x1_scale": ones(4, 1).float(), "x2_scale": ones(1, 3).float()}
    experts = {"gmm_x": ones(2 * size, 5), "gmm_weight": ones(2, 5, 3), "mm_x": ones(4, 2), "mm_weight": ones(2, 3)}
    experts |= {"ep_world_size": size, "send_counts": [1] * 2 * size, "recv_counts": [1] * 2 * size}
    return [
        (ALL_REDUCE, {"x1": ones(4, 64), **floats}),
        (ALL_REDUCE, {"x1": ones(4, 64), "antiquant_group_size": 32, **weight_only}),
        (ALL_REDUCE, {"x1": ones(4, 64).char(), **integers, **quantized}),
        (ALL_GATHER, {"input": ones(4, 64), "world_size": size, **floats}),
        (ALL_GATHER, {"input": ones(4, 64).char(), "world_size": size, **integers, **scaled}),
        (SCATTER, {"input": ones(4, 64), "world_size": size, **floats}),
        (SCATTER, {"input": ones(4, 64).char(), "world_size": size, **integers, **scaled}),
        (DISPATCH, experts),
        (COMBINE, experts),
    ]


def spoilt(value, kind):
    integers = (-1, 0, 1, 3, 2**62, 2**63 - 1, -(2**62))
    if isinstance(value, torch.Tensor):
        dtypes = (torch.bool, torch.int8, torch.int32, torch.int64, torch.half, torch.double, torch.float8_e5m2)
        yield from (value.new_ones(()), value[None], value.flatten(), *map(value.to, dtypes))
        for dim in range(value.dim()):
            yield from (torch.cat([value, value], dim), value.narrow(dim, 0, 0), value.narrow(dim, 0, 1))
    elif "Tensor" in kind:
        yield from (torch.ones(()), torch.ones(0), torch.ones(3).half(), torch.ones(2, 2).bool())
    elif "List" in kind:
        yield from ([], [1], *([*(value or [0])[1:], each] for each in integers))
    elif kind == "bool":
        yield not value
    else:
        yield from ("", "x") if "str" in kind else integers
    if kind.startswith("Optional"):
        yield None


def _one_spoilt_argument(rank, size):
    for name, good in good_calls(size):
        operator, good, refusals = getattr(torch.ops.npu, name).default, good | {"hcom": comm_name()}, 0
        operator(**mapped(dense, good))
        for parameter in (each for each in operator._schema.arguments if "ScalarType" not in str(each.real_type)):
            for bad in spoilt(good.get(parameter.name, parameter.default_value), str(parameter.type)):
                try:
                    operator(**mapped(dense, good | {parameter.name: bad}))
                except RuntimeError as error:
                    refusals += 1
                    assert str(error).startswith(f"{name}: "), (parameter.name, bad, error)
        assert refusals > 0


def test_one_spoilt_argument_gives_a_result_or_names_the_operator(ranks):
    ranks.run(1, _one_spoilt_argument, mode="off")


def _refusals(rank, size):
    calls, half = good_calls(size), torch.ones(3).half()
    for index, change, kind, message in [
        (0, {"hcom": "other"}, RuntimeError, "get_hccl_comm_name.*'other'"),
        (0, {"reduce_op": "max"}, RuntimeError, "reduce_op to be 'sum'"),
        (0, {"dequant_scale": half}, RuntimeError, "no dequant_scale"),
        (0, {"antiquant_scale": half}, RuntimeError, "no antiquant_scale"),
        (0, {"x3": half}, RuntimeError, r"x3 to have shape \[4, 3\]"),
        (0, {"comm_quant_mode": 1}, NotImplementedError, "comm_quant_mode"),
        (0, {"group_sizes": [1, 1, 32]}, NotImplementedError, "group_sizes"),
        (0, {"y_dtype": torch.float32}, NotImplementedError, "y_dtype"),
        (0, {"x1_dtype": torch_npu.hifloat8}, NotImplementedError, "8-bit"),
        (1, {"antiquant_scale": None}, RuntimeError, "antiquant_scale for an int8 x2"),
        (1, {"antiquant_group_size": 16}, RuntimeError, r"antiquant_scale to have shape \[4, 3\]"),
        (2, {"comm_quant_scale_2": None}, RuntimeError, "both of"),
        (2, {"bias": half}, RuntimeError, "bias to be Int"),
        (3, {"gather_index": 1}, NotImplementedError, "gather_index"),
        (3, {"world_size": 4}, RuntimeError, "world_size to be 2"),
        (3, {"x2_scale": half}, RuntimeError, "no x2_scale"),
        (4, {"output_dtype": torch.int8}, RuntimeError, "output_dtype"),
        (5, {"input": torch.ones(3, 64).half()}, RuntimeError, "divisible by world_size"),
        (5, {"comm_mode": "cpu"}, RuntimeError, "comm_mode"),
        (6, {"x2_scale": None}, RuntimeError, "x2_scale for an int8 x2"),
        (7, {"send_counts": [1, 1, 1, 2]}, RuntimeError, "sum to the 4 rows"),
        (7, {"send_counts_tensor": half.long()}, NotImplementedError, "send_counts_tensor"),
        (8, {"recv_counts": [1, 1, 3, -1]}, RuntimeError, "recv_counts to be from 0"),
        (8, {"mm_weight": None}, RuntimeError, "both of"),
    ]:
        name, good = calls[index]
        # Only one rank makes the call, so one that communicated first would never return.
        if rank == 0:
            with pytest.raises(kind, match=f"{name}: .*{message}"):
                getattr(torch_npu, name)(**mapped(dense, {"hcom": comm_name()} | good | change))
    dist.barrier()


def test_bad_arguments_are_refused_before_any_communication(ranks):
    ranks.run(2, _refusals, mode="off", timeout=20)


def test_shapes_are_symbolic_and_need_no_group():
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import, and the ranks import this module

    def products(x1, x2):
        return (
            torch_npu.npu_mm_all_reduce_base(x1, x2, "none"),
            torch_npu.npu_all_gather_base_mm(x1, x2, "none", 8)[0],
            torch_npu.npu_mm_reduce_scatter_base(x1, x2, "none", 8),
        )

    graph = make_fx(products, tracing_mode="symbolic")(torch.ones(24, K).half().npu(), torch.ones(K, 5).half().npu())
    first, *_, last = graph.graph.nodes
    m, *rows = (node.meta["val"].shape[0].node.expr for node in (first, *last.all_input_nodes))
    assert [each.subs(m, 80) for each in rows] == [80, 640, 10]
