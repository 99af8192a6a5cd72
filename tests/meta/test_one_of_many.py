"""One process as one rank, with no peers."""

import argparse

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_npu
from examples import size_llama

RANKS = 64


@pytest.fixture(params=[0, 37])
def rank(request, monkeypatch):
    monkeypatch.setenv("RANK", str(request.param))
    monkeypatch.setenv("WORLD_SIZE", str(RANKS))
    dist.init_process_group("hccl")
    yield request.param
    dist.destroy_process_group()


def steps(model, width=256):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):  # DDP rebuilds its buckets in the second
        model(torch.randn(64, width, device="npu")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def perceptron(width=256):
    return nn.Sequential(nn.Linear(width, width, device="npu"), nn.ReLU(), nn.Linear(width, width, device="npu"))


def test_peers_hold_what_this_rank_holds(rank, assumed):
    gathered = [None] * RANKS
    dist.all_gather_object(gathered, {"rank": rank})
    assert gathered == [{"rank": rank}] * RANKS
    dist.all_reduce(count := torch.tensor([5]).npu())
    dist.broadcast(count, 1)
    assumed()
    assert (count.item(), assumed()) == (5, ["assumed-value"])


def test_every_collective_returns(rank):
    part, whole = torch.empty(2**24, device="npu"), torch.empty(RANKS * 2**24, device="npu")
    lengths = torch.zeros(3, dtype=torch.long, device="npu")
    before = torch.npu.memory_allocated()
    dist.all_gather_into_tensor(whole, part, async_op=True).wait()
    dist.reduce_scatter_tensor(part, whole)
    dist.all_to_all_single(whole, whole)
    dist.send(part, 1)
    dist.recv(lengths, 1)
    dist.barrier()
    assert torch.npu.memory_allocated() == before
    with pytest.raises(RuntimeError, match="world_size times"):
        dist.all_gather_into_tensor(part, part)


def test_gloo_groups_do_not_wait(rank):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(count := torch.tensor(3), group=group)
    dist.monitored_barrier(group)
    assert (count.item(), group.size(), dist.get_backend(group)) == (3, RANKS, "gloo")


@pytest.mark.parametrize("backend", [None, "cpu:gloo,npu:hccl"])
@pytest.mark.parametrize("method", ["tcp://127.0.0.1:1", "file:///missing/store"])
def test_any_rendezvous_returns(backend, method):
    dist.init_process_group(backend, init_method=method, rank=3, world_size=8)
    try:
        dist.all_reduce(torch.ones(2, device="npu"))
        assert (dist.get_rank(), dist.get_world_size()) == (3, 8)
    finally:
        dist.destroy_process_group()


def test_a_missing_rank_is_named(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="whole number for RANK"):
        dist.init_process_group("hccl")


@pytest.mark.parametrize("unused", [False, True])
def test_ddp(rank, unused):
    model = nn.Sequential(perceptron(), nn.SyncBatchNorm(256, device="npu"))
    assert len(steps(nn.parallel.DistributedDataParallel(model, find_unused_parameters=unused)).state) == 6


def test_fsdp(rank):
    [state] = steps(FullyShardedDataParallel(perceptron(), device_id=0)).state.values()
    assert state["exp_avg"].numel() == 2 * 257 * 256 // RANKS


def test_tensor_parallelism(rank):
    # DTensor caches the groups of a mesh, and would take the other rank's for this one.
    mesh = dist.init_device_mesh("npu", (8, 8), mesh_dim_names=("data", f"tensor{rank}"))
    model = parallelize_module(perceptron(), mesh[f"tensor{rank}"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert steps(model).state[model[0].weight]["exp_avg"].to_local().shape == (32, 256)


def test_fused_collectives(rank):
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    x, weight = (torch.empty(size, 512, dtype=torch.half, device="npu") for size in (128, 512))
    assert torch_npu.npu_mm_reduce_scatter_base(x, weight, name, RANKS).shape == (128 // RANKS, 512)


def test_fsdp2_keeps_a_share_of_a_large_model(rank, monkeypatch):
    shape = size_llama.Shape(2, 8192, 28672, 64, 8, 128256, 8192)
    monkeypatch.setitem(size_llama.MODELS, "wide", shape)
    torch.npu.reset_peak_memory_stats()
    with torch_npu.check.mode("error"):
        size_llama.train(argparse.Namespace(model="wide", recompute=True, steps=2, batch_size=1, length=None))
    logits = shape.length * shape.vocabulary * 4
    assert 2 * logits < torch.npu.max_memory_allocated() < 8 * logits
