"""Each collective against the same sums and copies in one process."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import torch_npu

Op = dist.ReduceOp
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
MOVED = (*FLOATS, *INTEGERS, torch.bool, torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.complex64)
SIZES = pytest.mark.parametrize("size", [1, 2, 3, 4])


def values(seed, *shape, dtype=torch.float32):
    """Small whole numbers, whose sums every dtype holds."""
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def dense(host):
    return host.npu()


def strided(host):
    wide = torch.stack([host.view(torch.uint8).view(*host.shape, host.itemsize)] * 2, -2)
    return wide.npu().view(host.dtype)[..., 1, 0]


def transposed(host):
    return host.mT.contiguous().npu().mT


def private(host):
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(host.npu(), 29)


def same(actual, expected):
    as_bytes = (tensor.cpu().contiguous().flatten().view(torch.uint8) for tensor in (actual, expected))
    assert actual.shape == expected.shape and torch.equal(*as_bytes), (actual, expected)


def _moves(rank, size):
    cases = [(dtype, dense) for dtype in MOVED] + [(torch.half, place) for place in (strided, transposed, private)]
    for dtype, place in cases:
        # What `source` has for `to`. Their numbers of rows differ, and some are none.
        def part(source, to, dtype=dtype):
            return values(source * 8 + to, (source + 2 * to) % 3, 5, dtype=dtype)

        def blank(like, place=place):
            return place(torch.ones(like.shape).to(like.dtype))

        even, root = [values(each, 3, 5, dtype=dtype) for each in range(size)], size - 1
        dist.broadcast(tensor := place(even[rank]), root)
        same(tensor, even[root])

        for parts in (even, [part(each, 0) for each in range(size)]):
            dist.all_gather(gathered := [blank(each) for each in parts], place(parts[rank]))
            list(map(same, gathered, parts))
            dist.gather(place(parts[rank]), gathered := [blank(each) for each in parts] if rank == root else None, root)
            list(map(same, gathered or [], parts))
            dist.scatter(own := blank(parts[rank]), [place(each) for each in parts] if rank == root else None, root)
            same(own, parts[rank])
            rows = [len(each) for each in parts]
            torch_npu.distributed.all_gather_into_tensor_uneven(
                whole := blank(torch.cat(parts)), place(parts[rank]), rows
            )
            same(whole, torch.cat(parts))
        for join in (torch.cat, torch.stack):
            dist.all_gather_into_tensor(whole := blank(join(even)), place(even[rank]))
            same(whole, join(even))

        sent, received = [part(rank, each) for each in range(size)], [part(each, rank) for each in range(size)]
        dist.all_to_all(outputs := [blank(each) for each in received], [place(each) for each in sent])
        list(map(same, outputs, received))
        rows = [[len(each) for each in parts] for parts in (received, sent)]
        dist.all_to_all_single(whole := blank(torch.cat(received)), place(torch.cat(sent)), *rows)
        same(whole, torch.cat(received))

        for step in range(size):
            ahead, behind = (rank + step) % size, (rank - step) % size
            ring = [
                dist.P2POp(dist.isend, place(part(rank, 0)), ahead),
                dist.P2POp(dist.irecv, own := blank(part(behind, 0)), behind),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()
            same(own, part(behind, 0))


@SIZES
def test_moves_of_any_dtype_layout_and_sizes(ranks, size):
    ranks.run(size, _moves, mode="warn")


def _reductions(rank, size):
    folds = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum, Op.AVG: torch.add}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    cases = [(op, fold, dtype, dense) for op, fold in folds.items() for dtype in (*FLOATS, *INTEGERS, torch.uint32)]
    cases += [
        (op, fold, dtype, dense) for op, fold in bitwise.items() for dtype in (torch.int16, torch.int32, torch.bool)
    ]
    cases += [(op, folds[op], torch.bool, dense) for op in (Op.SUM, Op.MIN)]
    cases += [(Op.SUM, torch.add, dtype, place) for dtype in FLOATS[::2] for place in (strided, transposed, private)]
    cases += [(dist._make_nccl_premul_sum(0.5), None, dtype, dense) for dtype in FLOATS]
    for op, fold, dtype, place in cases:
        inputs = [values(each, 3 * size, 5, dtype=dtype) for each in range(size)]
        wide = [each.double() if dtype.is_floating_point else each.long() for each in inputs]
        total = functools.reduce(fold, wide) if fold else sum(wide) / 2
        total = (total / size if op == Op.AVG else total).to(dtype)

        dist.all_reduce(tensor := place(inputs[rank]), op)
        same(tensor, total)
        dist.reduce(tensor := place(inputs[rank]), size - 1, op)
        same(tensor, total if rank == size - 1 else inputs[rank])
        dist.reduce_scatter_tensor(own := place(inputs[0][:3]), source := place(inputs[rank]), op)
        same(own, total.chunk(size)[rank])
        same(source, inputs[rank])

        rows = [0] * (size - 1) + [3 * size] if dtype == torch.int8 else [2] * (size - 1) + [size + 2]
        dist.reduce_scatter(
            own := place(inputs[0][: rows[rank]]), [place(each) for each in inputs[rank].split(rows)], op
        )
        same(own, total.split(rows)[rank])
        own = place(inputs[0][: rows[rank]])
        torch_npu.distributed.reduce_scatter_tensor_uneven(own, place(inputs[rank]), rows, op)
        same(own, total.split(rows)[rank])


@SIZES
def test_reductions(ranks, size):
    ranks.run(size, _reductions, mode="warn")


def _large_and_in_place(rank, size):
    inputs = [
        torch.randn(size * 70_001, generator=torch.Generator().manual_seed(each)).bfloat16() for each in range(size)
    ]
    total = functools.reduce(torch.add, [each.float() for each in inputs]).bfloat16()
    dist.all_reduce(tensor := inputs[rank].npu())
    same(tensor, total)

    tensor = inputs[rank].npu()
    dist.reduce_scatter_tensor(own := tensor.chunk(size)[rank], tensor)
    dist.all_gather_into_tensor(tensor, own)
    same(tensor, total)
    dist.all_gather_into_tensor(whole := tensor.new_empty(size, len(tensor)), inputs[rank].npu())
    same(whole, torch.stack(inputs))

    tensor = inputs[rank].npu()
    dist.all_to_all_single(tensor, tensor)
    same(tensor, torch.cat([each.chunk(size)[rank] for each in inputs]))

    dist.all_reduce(scalar := torch.tensor(rank + 1.0).npu())
    dist.all_reduce(torch.empty(0, device="npu"))
    assert scalar.item() == size * (size + 1) / 2
    dist.all_reduce(huge := torch.tensor([2**63 * (rank == 1) + rank], dtype=torch.uint64).npu(), Op.MAX)
    assert huge.item() == 2**63 + 1


def test_large_scalar_empty_and_in_place_tensors_with_half_sums_rounded_once(ranks):
    ranks.run(3, _large_and_in_place)


def _recut(rank, size):
    found = []
    for count, length in ((1, 6), (1, 4), (4, 2), (2, 5)):
        parts = list(torch.arange(1.0, count * length + 1).npu().chunk(count))
        dist.reduce_scatter(own := torch.empty(3, device="npu"), parts)
        found.append(own.tolist())
    return found


def test_reduce_scatter_cuts_a_list_of_one_shape_anew(ranks):
    assert ranks.run(2, _recut) == [[[2, 4, 6]] * 4, [[8, 10, 12], [8, 0, 0], [8, 10, 12], [8, 10, 12]]]


def _asynchronous(rank, size):
    store = dist.distributed_c10d._get_default_store()
    x, whole = torch.full((4,), rank + 1.0).npu(), torch.empty(4 * size, device="npu")
    if rank == 1:
        store.get("launched")
    first = dist.all_reduce(x, async_op=True)
    second = dist.all_gather_into_tensor(whole, x, async_op=True)  # the same stream, so no wait is needed between
    if rank == 0:
        assert not first.is_completed()
        store.set("launched", "")
    second.wait()
    assert whole.tolist() == [3] * 8 and first.is_completed()

    dist.all_reduce(x, async_op=True)
    torch.npu.synchronize()
    assert x.tolist() == [6] * 4

    def again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    assert dist.all_reduce(x, async_op=True).get_future().then(again).wait().tolist() == [26] * 4

    backend = dist.group.WORLD._get_backend(x.device)
    backend._group_start()
    first, second = (dist.all_reduce(torch.ones(count).npu(), async_op=True) for count in (1, 2**20))
    backend._group_end()
    first.wait()
    torch.npu.current_stream().synchronize()
    assert second.is_completed()

    # FSDP frees memory in this way.
    work = dist.all_gather_into_tensor(whole, x, async_op=True)
    x.untyped_storage().resize_(0)
    torch.zeros(4, device="npu")
    work.wait()
    assert whole.tolist() == [12] * 8


def test_asynchronous_work_and_futures(ranks):
    ranks.run(2, _asynchronous)


def _other_forms(rank, size):
    x, world, total = torch.full((size,), rank + 1.0).npu(), dist.group.WORLD, size * (size + 1) / 2
    numbers = [each + 1 for each in range(size)]
    assert functional.all_reduce(x, "sum", world).tolist() == [total] * size
    assert functional.all_gather_tensor(x[:1], 0, world).tolist() == numbers
    assert functional.reduce_scatter_tensor(x, "avg", 0, world).tolist() == [total / size]
    assert functional.all_to_all_single(x, None, None, world).tolist() == numbers
    assert [each.tolist() for each in functional.all_reduce_coalesced([x, x[:1]], "max", world)] == [
        [size] * size,
        [size],
    ]

    outputs = [torch.empty(size, device="npu") for _ in range(2)]
    with dist._coalescing_manager(device=x.device, async_ops=True) as manager:
        for output in outputs:
            dist.all_gather_into_tensor(output, x[:1])
    manager.wait()
    assert [each.tolist() for each in outputs] == [numbers] * 2

    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * each} for each in range(size)]
    dist.gather_object(rank, objects if rank == 1 else None, dst=1)
    dist.scatter_object_list(own := [None], objects, src=1)
    dist.broadcast_object_list(objects, src=1)
    assert (own, objects) == ([rank], list(range(size)))
    dist.barrier()

    odd = dist.new_group([1, 3], pg_options=(options := torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()))
    assert options.group_id == ""
    if rank % 2:
        dist.all_reduce(x, group=odd)
        dist.send(x + 1, 1, group=odd) if rank == 3 else dist.recv(x, 3, group=odd)
        assert x.tolist() == [7 if rank == 1 else 6] * size
    groups = [world, odd] if rank % 2 else [world]
    return [group._get_backend(x.device).get_hccl_comm_name(rank) for group in groups]


def test_functional_coalesced_and_object_forms_and_subgroups(ranks):
    names = ranks.run(4, _other_forms)
    assert names[1] == names[3] and names[0] == names[2] == names[1][:1] and len(set(names[1])) == 2


def test_hccl_is_the_default_for_npu():
    assert dist.get_default_backend_for_device("npu") == "hccl" and dist.is_hccl_available()
