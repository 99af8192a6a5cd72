"""hccl on an engine with queues, watched on the simulated GPU. Two ranks have a GPU each, and three share them."""

import pytest
import torch
import torch.distributed as dist
from engine_checks import ENGINE, SIMULATED

from torch_npu import check
from torch_npu._engines import cuda

pytestmark = pytest.mark.skipif(not SIMULATED or ENGINE != "cuda", reason="needs the simulated GPU")
gpu = torch.ops.simulated_gpu


def _traffic(rank, size):
    """Returns the sizes of the groups that were linked, and the races."""
    linked, stock = [], cuda._nccl
    cuda._nccl = lambda *group: linked.append(group[2]) or stock(*group)
    gpu.take_races()
    try:
        with torch.npu.stream(torch.npu.Stream()):
            total = torch.full((5,), rank + 1.0, device="npu")
            gathered, received = total.new_zeros(5 * size), total.new_zeros(5)
            works = [dist.all_reduce(total, async_op=True)]
            # Its input is freed as soon as the call has been queued.
            works.append(dist.all_gather_into_tensor(gathered, torch.full_like(total, rank), async_op=True))
            works.append(dist.irecv(received, (rank - 1) % size))
            works.append(dist.isend(torch.full_like(total, rank), (rank + 1) % size))
            for work in works:
                work.wait()
            assert (total + received).tolist() == [size * (size + 1) / 2 + (rank - 1) % size] * 5
            assert gathered[::5].tolist() == list(range(size))

            bits = torch.full((2,), 1 << rank, device="npu")
            with check.mode("off"):
                future = dist.all_reduce(bits, dist.ReduceOp.BOR, async_op=True).get_future()
            assert future.then(lambda done: done.value()[0] + 1).wait().tolist() == [1 << size] * 2
    finally:
        cuda._nccl = stock
    return sorted(linked), gpu.take_races()


@pytest.mark.parametrize("mode", ["error", "off"])
def test_ranks_with_gpus_of_their_own_are_linked_and_streams_stay_in_order(ranks, mode):
    assert ranks.run(2, _traffic, mode=mode) == [([2, 2, 2], [])] * 2
    # The first and the last share a GPU, so there is no link between them, nor one for all three.
    assert ranks.run(3, _traffic, mode=mode) == [([2], []), ([2, 2], []), ([2], [])]


def _waits(rank, size):
    x = torch.ones(4, device="npu")
    dist.all_reduce(x)
    ran_ahead = not torch.npu.current_stream().query()
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    return ran_ahead, torch.npu.current_stream().query(), x.tolist()


def test_the_host_runs_ahead_of_a_linked_collective_but_not_of_a_barrier(ranks):
    assert ranks.run(2, _waits) == [(True, True, [4.0] * 4)] * 2


def _changes_device(rank, size):
    sums = []
    for index in (rank, 1 - rank):
        x = torch.full((3,), index + 1.0, device=f"npu:{index}")
        dist.all_reduce(x)
        sums.append(x.tolist())
    return sums


def test_a_link_serves_tensors_of_another_gpu(ranks):
    assert ranks.run(2, _changes_device) == [[[3.0] * 3] * 2] * 2
