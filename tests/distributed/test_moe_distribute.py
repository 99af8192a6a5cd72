"""Dispatch and combine against the same mixture of experts in one process, in fp64."""

import functools
import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_npu

WIDTH = 32
DISPATCH = {1: torch_npu.npu_moe_distribute_dispatch, 2: torch_npu.npu_moe_distribute_dispatch_v2}
COMBINE = {1: torch_npu.npu_moe_distribute_combine, 2: torch_npu.npu_moe_distribute_combine_v2}
VERSIONS = pytest.mark.parametrize("version", [1, 2])


@dataclass
class Case:
    dtype: torch.dtype = torch.bfloat16
    per_rank: int = 3
    k: int = 2
    uneven: bool = False
    fewest: int = 1  # tokens of an uneven batch
    mask: str | None = None
    quantised: bool = False
    smoothed: bool = False
    counting: int = 1
    one_rank_chosen: bool = False
    shared_x: bool = False
    shared: int = 0
    shared_ranks: int = 0
    special: tuple[int, int, int] = (0, 0, 0)  # zero, copy and constant experts


def place(rank, size, experts):
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    return {"group_ep": name, "ep_world_size": size, "ep_rank_id": rank, "moe_expert_num": experts}


def moved(arguments, device="npu"):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


def signatures(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def batch(case, source, choices):
    """One rank's tokens, their experts and weights, and which slots are active."""
    tokens = (3 * source + 2) % 5 + case.fewest if case.uneven else 5
    ids = torch.rand(tokens, case.per_rank if case.one_rank_chosen else choices).argsort(1)[:, : case.k].int()
    active = {
        None: torch.ones(tokens, case.k, dtype=torch.bool),
        "tokens": (torch.arange(tokens) < 2 * source)[:, None].expand(-1, case.k),
        "slots": torch.rand(tokens, case.k) < 0.6,
        "nothing": torch.zeros(tokens, case.k, dtype=torch.bool),
    }[case.mask]
    return torch.randn(tokens, WIDTH).to(case.dtype), ids.masked_fill(~active, -1), torch.rand(tokens, case.k), active


def check_layer(rank, size, version, case):
    """Expert e is tanh(x @ matrices[e]). Tables list the shared experts first."""
    experts = case.per_rank * (size - case.shared_ranks)
    zeros, copies, constants = case.special
    batches = [batch(case, source, experts + sum(case.special)) for source in range(size)]
    matrices = torch.randn(case.shared + experts, WIDTH, WIDTH, dtype=torch.float64) / WIDTH**0.5
    smoothing = torch.rand(case.shared + experts, WIDTH) + 0.5 if case.smoothed else torch.ones(len(matrices), WIDTH)
    alpha_1, alpha_2, v = torch.randn(3, constants, WIDTH).to(case.dtype)
    x, ids, weights, active = batches[rank]
    most = max(len(each[0]) for each in batches)

    common = place(rank, size, experts) | {"global_bs": most * size if case.uneven else 0}
    common |= {"shared_expert_num": case.shared, "shared_expert_rank_num": case.shared_ranks, "expert_ids": ids}
    if case.mask:
        common["x_active_mask"] = active if case.mask == "slots" else active[:, 0]
    if any(case.special):
        common |= {"zero_expert_num": zeros, "copy_expert_num": copies, "const_expert_num": constants}
    arguments = common | {
        "x": x.T.contiguous().T,
        "expert_scales": weights,
        "scales": smoothing if case.smoothed else None,
        "quant_mode": 2 * case.quantised,
        "expert_token_nums_type": case.counting,
    }
    results = DISPATCH[version](**moved(arguments))
    assert signatures(results) == signatures(DISPATCH[version](**moved(arguments, "meta")))
    rows, row_scales, places, counts, ends, _, row_weights = (result.cpu() for result in results)

    # What this rank's experts should get: (expert, source, token, weight), in the order of the rows.
    if rank < case.shared_ranks:
        replicas = case.shared_ranks // case.shared
        held = [rank // replicas]
        wanted = [
            (held[0], source, token, 1.0)
            for source in range(rank % replicas, size, replicas)
            for token in batches[source][3].any(1).nonzero().flatten().tolist()
        ]
    else:
        held = [case.shared + (rank - case.shared_ranks) * case.per_rank + each for each in range(case.per_rank)]
        wanted = [
            (expert, source, token, batches[source][2][token, slot].item())
            for expert, source in itertools.product(held, range(size))
            for token, slot in (batches[source][1] == expert - case.shared).nonzero().tolist()
        ]
        assert len(rows) == most * size * min(case.per_rank, case.k)
    tally = torch.tensor([[sum(row[:2] == (e, source) for row in wanted) for source in range(size)] for e in held])
    assert counts.tolist() == (tally.sum(1) if case.counting else tally.sum(1).cumsum(0)).tolist()
    assert ends.tolist() == tally.flatten().cumsum(0).tolist()
    assert row_weights[: len(wanted)].tolist() == [row[3] for row in wanted]
    assert rows.dtype == (torch.int8 if case.quantised else case.dtype) and not rows[len(wanted) :].any()

    def seen_by(expert, token):
        """The token's row, and its scale."""
        if not case.quantised:
            return token.double(), 1.0
        smooth = token.double() * smoothing[expert]
        return smooth, smooth.abs().max().item() / 127

    outputs = torch.full(rows.shape, torch.nan, dtype=case.dtype)
    for at, (expert, source, token, _) in enumerate(wanted):
        original = batches[source][0][token]
        exact, scale = seen_by(expert, original)
        if case.quantised:
            assert row_scales[at].item() == pytest.approx(scale, rel=1e-6)
            assert (rows[at] - exact / scale).abs().max() <= 0.5001
        else:
            assert torch.equal(rows[at], original)
        # The row is right, so the expert takes the original: combine is then held to rounding alone.
        outputs[at] = torch.tanh(original.double() @ matrices[expert])

    def expert_output(expert, token):
        return torch.tanh(token.double() @ matrices[expert]).to(case.dtype).double()

    shared_x = torch.randn(len(x), 1, WIDTH).to(case.dtype)
    expected = shared_x[:, 0].double() * case.shared_x
    for token, slot in active.nonzero().tolist():
        expert, weight = ids[token, slot].item(), weights[token, slot].item()
        if expert < experts:
            expected[token] += weight * expert_output(case.shared + expert, x[token])
        elif (constant := expert - experts - zeros - copies) >= 0:
            expected[token] += weight * (
                alpha_1[constant] * x[token].double() + alpha_2[constant] * v[constant].double()
            )
        elif expert >= experts + zeros:
            expected[token] += weight * x[token].double()
    for token, expert in itertools.product(active.any(1).nonzero().flatten().tolist(), range(case.shared)):
        expected[token] += expert_output(expert, x[token])

    arguments = common | {
        "expand_x": outputs,
        "expand_idx" if version == 1 else "assist_info_for_combine": places,
        "ep_send_counts": ends,
        "expert_scales": weights,
        "expand_scales": row_weights,
        "shared_expert_x": shared_x if case.shared_x else None,
    }
    if copies or constants:
        arguments["ori_x"] = x
    if constants:
        arguments |= {"const_expert_alpha_1": alpha_1, "const_expert_alpha_2": alpha_2, "const_expert_v": v}
    combined = COMBINE[version](**moved(arguments))
    assert signatures([combined, COMBINE[version](**moved(arguments, "meta"))]) == signatures([x, x])
    torch.testing.assert_close(combined.cpu().double(), expected, rtol=torch.finfo(case.dtype).eps / 2, atol=2e-6)


def _layers(rank, size, version, cases):
    for seed, case in enumerate(cases):
        torch.manual_seed(seed)  # every rank draws all the batches, and then numbers of its own
        try:
            check_layer(rank, size, version, case)
        except Exception as error:
            raise AssertionError(case) from error


@VERSIONS
@pytest.mark.parametrize("size", [2, 4])
def test_a_layer_matches_one_process(ranks, size, version):
    cases = [
        Case(),
        Case(torch.float16, per_rank=1, counting=0),
        Case(k=5, quantised=True, counting=0, uneven=True),
        Case(quantised=True, smoothed=True, one_rank_chosen=True),
    ]
    if version == 2:
        cases += [Case(mask="tokens", quantised=True), Case(mask="slots", k=4, special=(2, 2, 0))]
        cases += [Case(mask="nothing", quantised=True, smoothed=True)]
    ranks.run(size, _layers, version, cases, timeout=30)


@VERSIONS
def test_what_an_atlas_a2_lacks(ranks, version):
    cases = [
        Case(torch.float32, shared_x=True, mask="tokens"),
        Case(torch.float64, quantised=True, smoothed=True),
        Case(shared=1, shared_ranks=2, quantised=True, smoothed=True, uneven=True, fewest=0),
    ]
    if version == 2:
        cases += [Case(shared=2, shared_ranks=2, mask="slots", quantised=True, smoothed=True)]
        cases += [Case(shared=1, shared_ranks=3, k=4, special=(1, 1, 2), shared_x=True)]
    ranks.run(4, _layers, version, cases, mode="off", timeout=30)


def _with_grouped_matmul(rank, size):
    """Small whole numbers, so every path is exact."""
    weights, tokens = (
        torch.randint(-1, 2, (2 * size, WIDTH, WIDTH)).half(),
        torch.randint(-2, 3, (size, 5, WIDTH)).half(),
    )
    x, ids = tokens[rank], torch.rand(size, 5, 2 * size).argsort(2)[rank, :, :2].int()
    scales = torch.tensor([0.5, 2.0]).expand(5, 2)
    expected = torch.einsum("th,tkhn,tk->tn", x.double(), weights[ids].double(), scales.double())

    def plain(operator):
        return functools.partial(operator.default._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)

    where = place(rank, size, 2 * size).values()
    for device, form in [("npu", lambda operator: operator), ("cpu", plain)]:
        rows, _, assist, counts, ends, _, _ = form(DISPATCH[2])(x.to(device), ids.to(device), *where)
        own = weights[2 * rank : 2 * rank + 2].npu()
        [outputs] = torch_npu.npu_grouped_matmul(
            [rows.npu()], [own], group_list=counts.npu(), group_list_type=1, group_type=0, split_item=2
        )
        y = form(COMBINE[2])(outputs.to(device), ids.to(device), assist, ends, scales.to(device), *where)
        assert torch.equal(y.cpu().double(), expected)


def test_kernels_and_plain_definitions_feed_a_grouped_product(ranks):
    ranks.run(2, _with_grouped_matmul, mode="warn", timeout=30)


def _packed(rank, size):
    def tokens(source):
        return torch.arange(2 * WIDTH, dtype=torch.int32).view(2, WIDTH) * 33_554_431 - source

    ids, scales = torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([10.0, 20.0]) + rank
    rows, row_scales, *_ = DISPATCH[2](tokens(rank).npu(), ids.npu(), **place(rank, size, 2), scales=scales.npu())
    assert torch.equal(rows[:2].cpu(), torch.stack([tokens(source)[1 - rank] for source in range(size)]))
    return row_scales[:2].tolist()


def test_packed_int4_passes_through_with_its_scales(ranks):
    assert ranks.run(2, _packed, timeout=30) == [[20, 21], [10, 11]]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def good_calls(rank, size):
    """Arguments of dispatch_v2 and of combine_v2, which together double x."""
    common = place(rank, size, size) | {"expert_ids": ints([0, 1], [1, 0], [0, 1]), "expert_scales": torch.ones(3, 2)}
    dispatch = common | {"x": torch.randn(3, WIDTH).half()}
    rows, _, places, _, ends, *_ = (result.cpu() for result in DISPATCH[2](**moved(dispatch)))
    return dispatch, common | {"expand_x": rows, "assist_info_for_combine": places, "ep_send_counts": ends}


def _refusals(rank, size):
    dispatch, combine = good_calls(rank, size)
    x, ids, rows = dispatch["x"], dispatch["expert_ids"], combine["expand_x"]
    for_both = [
        ({"group_ep": "none"}, "get_hccl_comm_name"),
        ({"ep_rank_id": 1 - rank}, "those of group_ep"),
        ({"ep_world_size": 0}, "ep_world_size to be from 1"),
        ({"moe_expert_num": 3}, "a multiple of the 2 ranks"),
        ({"expert_ids": ids + 1}, "values from 0 to 1, but got 2"),
        ({"expert_ids": ids - 1}, "values from 0 to 1, but got -1"),
        ({"expert_ids": ids.long()}, "expert_ids to be Int"),
        ({"expert_ids": ids[:, :0]}, "to have a column"),
        ({"expert_scales": torch.ones(3, 1)}, "expert_scales to have shape"),
        ({"x_active_mask": torch.tensor([True, False, True])}, "token 2 follows an inactive one"),
        ({"x_active_mask": torch.ones(2).bool()}, "x_active_mask to have shape"),
        ({"global_bs": 4}, "the largest batch times ep_world_size"),
        ({"global_bs": 2**62}, "global_bs to be from 0"),
        ({"shared_expert_rank_num": 1, "shared_expert_num": 0}, "shared_expert_num to be from 1"),
        ({"zero_expert_num": 2**63 - 1}, "zero_expert_num to be from 0"),
        ({"comm_alg": "ring"}, "comm_alg to be one of"),
        ({"tp_world_size": 2}, "not implemented"),
        ({"elastic_info": ints(0)}, "not implemented"),
        ({"performance_info": torch.zeros(2).long()}, "not implemented"),
        # Every rank hears of a disagreement.
        ({"global_bs": 6 + 2 * rank}, "global_bs .* 6 on rank 0 and 8 on rank 1"),
        ({"moe_expert_num": 2 + 2 * rank, "ep_send_counts": ints(0, 0, 0, 0)}, "2 on rank 0 and 4 on rank 1"),
    ]
    for_dispatch = [
        ({"x": x[:2]}, "expert_ids to have shape"),
        ({"x": x.int()}, "expected scales and quant_mode=0"),
        ({"x": x.bfloat16() if rank else x}, "Half on rank 0 and BFloat16 on rank 1"),
        ({"scales": torch.ones(2, WIDTH)}, "quant_mode=2 with scales"),
        ({"scales": torch.ones(1, WIDTH), "quant_mode": 2}, "scales to have shape"),
        ({"quant_mode": 1}, "not implemented"),
        ({"y_dtype": torch.int8}, "not implemented"),
        ({"expert_token_nums_type": 2}, "expert_token_nums_type to be from 0 to 1"),
        ({"expert_ids": ids * 0}, "at most 6 rows for rank 0, but got 12"),
    ]
    for_combine = [
        ({"assist_info_for_combine": ints(0, 0, 1, 1, 2, 3)}, r"\[5\] to be from 0 to 2"),
        ({"assist_info_for_combine": ints(-1, 0, 1, 1, 2, 2)}, r"\[0\] to be from 0 to 2"),
        ({"assist_info_for_combine": ints(0)}, "at least 6 elements"),
        ({"ep_send_counts": ints(3)}, "at least 2 elements"),
        ({"ep_send_counts": ints(3, 7)}, "values from 0 to 6, but got 7"),
        ({"ep_send_counts": ints(3, 2)}, "running totals"),
        ({"ep_send_counts": ints(3 - rank, 6)}, "rank 0 awaits 3 rows from expert 0 of rank 1, which has 2"),
        ({"expand_x": rows[:5]}, "values from 0 to 5, but got 6"),
        ({"expand_x": rows[:, rank:]}, "32 on rank 0 and 31 on rank 1"),
        ({"shared_expert_x": x[:2]}, "shared_expert_x to have shape"),
        ({"copy_expert_num": 1}, "expected ori_x"),
        ({"const_expert_num": 1, "ori_x": x}, "expected const_expert_alpha_1"),
        ({"comm_quant_mode": 2}, "not implemented"),
    ]
    for operator, good, changes in [(DISPATCH[2], dispatch, for_dispatch), (COMBINE[2], combine, for_combine)]:
        for change, message in for_both + changes:
            call = good | {name: value for name, value in change.items() if name in good or name != "ep_send_counts"}
            kind = NotImplementedError if message == "not implemented" else RuntimeError
            with pytest.raises(kind, match=f"npu_moe_distribute_.*{message}"):
                operator(**moved(call))
    with pytest.raises(RuntimeError, match=r"the call .* 0 on rank 0 and 1 on rank 1"):
        COMBINE[2](**moved(combine)) if rank else DISPATCH[2](**moved(dispatch))
    assert torch.equal(COMBINE[2](**moved(combine)).cpu(), 2 * x)


def test_bad_arguments_are_named_and_leave_the_group_usable(ranks):
    ranks.run(2, _refusals, mode="off", timeout=30)


@pytest.mark.parametrize(("version", "places"), [(1, 8 * 4), (2, 256 * 128)])
def test_shapes_need_no_group(version, places):
    x, ids, weights = torch.empty(8, 64).half(), torch.empty(8, 4).int(), torch.empty(8, 4)
    results = DISPATCH[version](
        x.to("meta"), ids.to("meta"), "", 16, 3, 32, expert_scales=weights.to("meta"), quant_mode=2, tp_world_size=1
    )
    assert signatures(results) == [
        ((256, 64), torch.int8),
        ((256,), torch.float32),
        ((places,), torch.int32),
        ((2,), torch.int64),
        ((32 + 2 * 128 * 4 * 2,), torch.int32),
        ((1,), torch.int32),
        ((256,), torch.float32),
    ]
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x, ids, weights = (mode.from_tensor(each, static_shapes=False) for each in (x, ids, weights))
        rows, _, places, _, ends, *_ = DISPATCH[version](x, ids, "", 16, 3, 32)
        combined = COMBINE[version](rows, ids, places, ends, weights, "", 16, 3, 32)
    assert isinstance(rows.shape[0], torch.SymInt) and rows.shape[0].node.expr.free_symbols
    assert combined.shape == x.shape
