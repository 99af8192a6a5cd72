"""Collectives run on a stream of their own."""

import pytest
import torch
import torch.distributed as dist

from torch_npu import check


def racing(other):
    return pytest.raises(RuntimeError, match=f"would race.*{other}")


def _program(rank, size):
    x, whole = torch.ones(4, device="npu"), torch.empty(4 * size, device="npu")
    work = dist.all_gather_into_tensor(whole, x, async_op=True)
    x.sum()
    with racing("write by hccl::all_gather_into_tensor"):
        whole.sum()
    with racing("read by hccl::all_gather_into_tensor"):
        x.zero_()
    work.wait()
    whole.sum()

    # Only the stream that waited may go on.
    work = dist.all_reduce(x, async_op=True)
    with torch.npu.stream(side := torch.npu.Stream()):
        work.wait()
        x.add_(1)
    with pytest.raises(RuntimeError, match="would race in hccl::all_reduce"):
        dist.all_reduce(x)
    torch.npu.current_stream().wait_stream(side)

    work = dist.irecv(x, 0) if rank else dist.isend(x, 1)
    with racing("hccl::recv" if rank else "hccl::send"):
        x.zero_()
    work.wait()

    check.clear()
    dist.all_reduce(torch.ones(4, device="npu"), async_op=True)  # its memory is held for it
    torch.zeros(4, device="npu")
    dist.all_reduce(x, async_op=True).get_future().wait()
    assert x.tolist() == [6] * 4
    assert check.findings() == []


def test_results_need_a_wait(ranks):
    ranks.run(2, _program)
