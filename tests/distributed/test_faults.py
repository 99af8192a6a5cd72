"""Dead, absent and disagreeing ranks, and bad arguments: an error, and never a hang."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from rank_pool import DIED

import torch_npu


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def _killed(rank, size):
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        dist.all_reduce(ones(4), async_op=True)
        torch.npu.synchronize()
    else:
        dist.recv(ones(4), 2)


def test_a_killed_rank(ranks):
    (_, first), (_, second), killed = ranks.attempt(3, _killed, timeout=10)
    assert killed == (False, DIED)
    assert "DistBackendError: HCCL all_reduce failed on rank 0 of 3" in first
    assert "DistBackendError: HCCL recv failed on rank 1 of 3" in second


def _leaving(rank, size):
    x = ones(4) * rank
    if rank == 1:
        time.sleep(0.2)
        dist.all_reduce(x)
        dist.recv(x, 0)
        return x.tolist()
    dist.all_reduce(ones(4), async_op=True)
    dist.isend(x + 7, 1)


def test_destroying_a_group_finishes_what_peers_wait_for(ranks):
    assert ranks.run(2, _leaving)[1] == [7] * 4


def test_a_process_exits_with_a_receive_outstanding(run_python):
    program = """
        import torch, torch.distributed as dist
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.group.WORLD.recv([torch.ones(1).npu()], 0, 0)
        dist.destroy_process_group()
        print("left")
    """
    assert run_python(program) == "left"


def _absent(rank, size):
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.get("over")
        return
    dist.distributed_c10d._get_default_group()._get_backend(torch.device("npu"))._set_default_timeout(0.5)
    work = dist.all_reduce(ones(4), async_op=True)
    try:
        with pytest.raises(dist.DistBackendError, match="timed out on rank 0 after 10 ms"):
            work.wait(0.01)
        with pytest.raises(RuntimeError, match="did not make this call within the timeout"):
            work.get_future().wait()
        assert work.is_completed()
    finally:
        store.set("over", "")


def test_a_rank_that_never_makes_the_call(ranks):
    start = time.monotonic()
    ranks.run(2, _absent, timeout=100)
    assert time.monotonic() - start < 100, "the group's first timeout was used"


def _disagreeing(rank, size):
    odd = rank == 1
    cases = {
        r"ranks 0, 2 called all_reduce SUM of float32 \[4\]; rank 1 called broadcast with root 0": lambda: (
            dist.broadcast(ones(4), 0) if odd else dist.all_reduce(ones(4))
        ),
        r"rank 1 called all_reduce SUM of float32 \[2, 3\]": lambda: dist.all_reduce(ones(2, 3) if odd else ones(4)),
        "rank 1 called all_reduce SUM of int32": lambda: dist.all_reduce(ones(4).int() if odd else ones(4)),
        "rank 1 called all_reduce MAX": lambda: dist.all_reduce(
            ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
        ),
        "rank 1 called broadcast with root 1": lambda: dist.broadcast(ones(4), int(odd)),
        "rank 1 called barrier": lambda: dist.barrier() if odd else dist.all_reduce(ones(4)),
        "rank 0 expected 1 elements from rank 1, which has 2": lambda: dist.all_to_all_single(
            ones(3), ones(3), None, [2, 1, 0] if odd else None
        ),
    }
    for message, call in cases.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    if rank == 0:
        dist.send(ones(9), 1)
    if odd:
        with pytest.raises(RuntimeError, match="rank 1 called recv for 4 elements of float32, but rank 0 sent 9"):
            dist.recv(ones(4), 0)
    dist.all_reduce(x := ones(1))
    assert x.item() == size


@pytest.mark.parametrize("mode", ["error", "warn"])
def test_disagreeing_ranks_are_named_and_the_group_lives_on(ranks, mode):
    ranks.run(3, _disagreeing, mode=mode)


def _bad_arguments(rank, size):
    torch.npu.config.allow_internal_format = True
    private, freed, uneven = torch_npu.npu_format_cast(ones(32, 32), 29), ones(4), torch_npu.distributed
    freed.untyped_storage().resize_(0)
    cases = {
        "storage_offset must be 0": lambda: dist.all_reduce(private[16:]),
        "needs 16 bytes": lambda: dist.all_reduce(freed),
        "memory of their own": lambda: dist.all_reduce(ones(1).expand(4)),
        "NPU and dense": lambda: dist.all_reduce(ones(4).to_sparse()),
        "same device": lambda: dist.all_gather_into_tensor(ones(4).to("npu:3"), ones(2)),
        "identical type": lambda: dist.all_gather_into_tensor(ones(4).int(), ones(2)),
        "world_size times": lambda: dist.all_gather_into_tensor(ones(5), ones(2)),
        "output size times": lambda: dist.reduce_scatter_tensor(ones(2), ones(5)),
        "each of 2 ranks, but got 3": lambda: dist.all_gather([ones(2)] * 3, ones(2)),
        "own part": lambda: dist.all_gather([ones(3), ones(3)], ones(2)),
        "divide equally": lambda: dist.all_to_all_single(ones(3), ones(3)),
        "0-dim": lambda: dist.all_to_all_single(ones(), ones()),
        "total dim 0 size": lambda: dist.all_to_all_single(ones(2), ones(2), [3, -1], [1, 1]),
        "Number of tensor splits": lambda: uneven.all_gather_into_tensor_uneven(ones(2), ones(1), [2]),
        "bitwise": lambda: dist.all_reduce(ones(2), dist.ReduceOp.BOR),
        "PreMulSum": lambda: dist.all_reduce(ones(2).int(), dist._make_nccl_premul_sum(2.0)),
        "group of 2, but got 5": lambda: dist.broadcast(ones(2), group_src=5),
        "any source": lambda: dist.recv(ones(2)),
    }
    for message, call in cases.items():
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            call()
    dist.barrier()


def test_bad_arguments_are_refused_before_anything_is_sent(ranks):
    ranks.run(2, _bad_arguments)
