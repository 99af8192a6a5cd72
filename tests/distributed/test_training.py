"""Each of PyTorch's forms of parallel training against one CPU process that sees the whole batch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_npu

STEPS, ROWS, WIDTH = 3, 16, 8
SIZES = pytest.mark.parametrize("size", [2, 4])

# The ranks import what they need as they go: these packages take seconds, which collection should not pay.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def blocks(count=3):
    return nn.Sequential(*(Block() for _ in range(count)))


def batches(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, 2, ROWS, *(shape or [WIDTH]), generator=generator)


def learn(model, x, y):
    (loss := F.mse_loss(model(x), y)).backward()
    return loss


def train(model, data, step=learn):
    """The losses. SGD, since Adam would hide a gradient of the wrong scale."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x, y in data:
        losses.append(step(model, x, y).detach())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def alone(model, data, step=learn):
    model = copy.deepcopy(model)
    return train(model, data, step), model.state_dict()


def share(data, rank, size):
    return data.chunk(size, dim=2)[rank].npu()


def over_ranks(losses, op=dist.ReduceOp.AVG):
    dist.all_reduce(losses, op)
    return losses


def whole(model):
    return {name: value.npu().full_tensor() for name, value in model.state_dict().items()}


def matches(actual, expected):
    assert_close(actual, expected, check_device=False)


class Branches(nn.Module):
    """Rows use the one branch or the other by their first value, and none uses `idle`."""

    def __init__(self):
        super().__init__()
        self.branches, self.idle = blocks(2), Block()

    def forward(self, x):
        out = torch.zeros_like(x)
        for branch, chosen in zip(self.branches, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            if chosen.any():
                out[chosen] = branch(x[chosen])
        return out


def _ddp(rank, size, variant):
    unused = variant == "unused parameters"
    model, data, hooked = Branches() if unused else blocks(), batches(), []
    if unused:  # so that each rank skips a branch that others use
        data[:, 0, :, 0] = torch.arange(ROWS) - ROWS / 2 + 0.5
        data[:, 0, :, 0] /= ROWS
    expected = alone(model, data)
    if rank > 0:
        nn.init.zeros_(next(model.parameters()))  # DDP starts from rank 0's
    wrapped = DistributedDataParallel(
        model.npu(),
        device_ids=[rank],
        bucket_cap_mb=2**-11,
        find_unused_parameters=unused,
        gradient_as_bucket_view=variant == "bucket views",
    )

    def hook(_state, bucket):
        hooked.append(bucket.index())
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0] / size)

    def accumulate(model, x, y):
        losses = []
        for context, rows in ((model.no_sync(), slice(0, None, 2)), (nullcontext(), slice(1, None, 2))):
            with context, torch_npu._C._OperatorLog() as log:
                (loss := F.mse_loss(model(x[rows]), y[rows]) / 2).backward()
            assert (("before", "hccl::all_reduce") in log.events) == bool(losses)
            losses.append(loss)
        return sum(losses)

    if variant == "hook":
        wrapped.register_comm_hook(None, hook)
    losses = train(wrapped, share(data, rank, size), accumulate if variant == "no_sync" else learn)
    matches((over_ranks(losses), model.state_dict()), expected)
    assert variant != "hook" or max(hooked) > 0


@SIZES
@pytest.mark.parametrize("variant", ["plain", "bucket views", "hook", "no_sync", "unused parameters"])
def test_ddp(ranks, size, variant):
    ranks.run(size, _ddp, variant)


def clipped(clip):
    def step(model, x, y):
        loss = learn(model, x, y)
        clip(model)
        return loss

    return step


def clip_parameters(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def _fsdp(rank, size, variant):
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model, data = blocks(), batches()
    expected = alone(model, data, clipped(clip_parameters))
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id=torch.device("npu", rank),
        sync_module_states=True,
        use_orig_params=variant == "original parameters",
        cpu_offload=CPUOffload(variant == "offload"),
    )
    losses = train(model, share(data, rank, size), clipped(lambda model: model.clip_grad_norm_(0.5)))
    matches((over_ranks(losses), model.state_dict()), expected)


@pytest.mark.parametrize(("size", "variant"), [(2, "plain"), (4, "plain"), (4, "original parameters"), (2, "offload")])
def test_fsdp(ranks, size, variant):
    ranks.run(size, _fsdp, variant)


def _fsdp2(rank, size, variant):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    model, data = blocks(), batches()
    model.insert(1, nn.Sequential(nn.Linear(WIDTH, 3), nn.Linear(3, WIDTH)))  # uneven shards, and an empty one
    step = learn if variant == "offload" else clipped(clip_parameters)  # hccl cannot sum a norm on the host
    expected = alone(model, data, step)
    shape, names = ((2, size // 2), ("replicate", "shard")) if variant == "hybrid" else ((size,), None)
    mesh = dist.init_device_mesh("npu", shape, mesh_dim_names=names)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy() if variant == "offload" else OffloadPolicy())
    losses = train(model, share(data, rank, size), step)
    matches((over_ranks(losses), whole(model)), expected)


@pytest.mark.parametrize(("size", "variant"), [(2, "plain"), (4, "plain"), (4, "hybrid"), (2, "offload")])
def test_fsdp2(ranks, size, variant):
    ranks.run(size, _fsdp2, variant)


class Attention(nn.Module):
    """Its heads have 4 values each, so it works with any share of them."""

    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(WIDTH), nn.Linear(16, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, 16, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        heads = (each(normed).unflatten(2, (-1, 4)).transpose(1, 2) for each in (self.query, self.key, self.value))
        return x + self.down(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


def _tensor_parallel(rank, size, activations):
    from torch.distributed.tensor import DTensor, distribute_module
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, data = nn.Sequential(Attention(), Block()), batches(5, WIDTH)
    expected = alone(model, data)
    mesh = dist.init_device_mesh("npu", (size,))
    local = activations == "local"
    plan = {name: ColwiseParallel(use_local_output=local) for name in ("0.query", "0.key", "0.value", "1.up")}
    parallelize_module(model.npu(), mesh, plan | {"*.down": RowwiseParallel()})
    for layer in model:
        distribute_module(layer.norm, mesh, input_fn=lambda _module, inputs, mesh: DTensor.from_local(inputs[0], mesh))
    assert model[0].query.weight.to_local().shape == (16 // size, WIDTH)
    matches((train(model, data.npu()), whole(model)), expected)


@pytest.mark.parametrize(("size", "activations"), [(2, "local"), (4, "local"), (2, "DTensor")])
def test_tensor_parallelism(ranks, size, activations):
    ranks.run(size, _tensor_parallel, activations)


def _pipeline(rank, size, kind):
    from torch.distributed import pipelining

    count = size * (2 if "Interleaved" in kind else 1)
    model, data = blocks(count), batches()
    losses, state = alone(model, data)
    own = nn.ModuleDict({str(index): model[index].npu() for index in range(rank, count, size)})
    stages = [pipelining.PipelineStage(own[index], int(index), count, torch.device("npu", rank)) for index in own]
    schedule = getattr(pipelining, kind)(stages if len(stages) > 1 else stages[0], 4, loss_fn=F.mse_loss)

    def step(_model, x, y):
        parts = []
        schedule.step(*([x] if rank == 0 else []), target=y if rank == size - 1 else None, losses=parts)
        return torch.stack(parts).mean() if parts else x.new_zeros(())

    matches(over_ranks(train(own, data.npu(), step), dist.ReduceOp.SUM), losses)
    matches(own.state_dict(), {name: state[name] for name in own.state_dict()})


@SIZES
@pytest.mark.parametrize("kind", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
def test_pipeline_parallelism(ranks, size, kind):
    ranks.run(size, _pipeline, kind)


class Mixture(nn.Module):
    """Each row goes to 2 of the first 3 of 4 experts, so one expert gets nothing."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH)

    def route(self, x):
        return self.router(x).softmax(1).topk(2)

    def forward(self, x):
        weights, chosen = self.route(x)
        return torch.einsum("rk,rko->ro", weights, torch.einsum("ri,rkio->rko", x, self.experts[chosen]).tanh())


class ParallelMixture(Mixture):
    def __init__(self, mixture, rank, size, exchange):
        super().__init__()
        self.router, self.experts = mixture.router, nn.Parameter(mixture.experts.detach().chunk(size)[rank])
        self.size, self.exchange = size, exchange

    def forward(self, x):
        weights, chosen = self.route(x)
        order, sent = chosen.flatten().argsort(), F.one_hot(chosen.flatten(), 4).sum(0)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        incoming, outgoing = (counts.view(self.size, -1).sum(1).tolist() for counts in (received, sent))
        rows = self.exchange(x[order // 2], incoming, outgoing).split(received.tolist())
        rows = torch.cat([each @ expert for each, expert in zip(rows, [*self.experts] * self.size, strict=True)])
        rows = self.exchange(rows.tanh(), outgoing, incoming)[order.argsort()]
        return (rows.view(-1, 2, WIDTH) * weights[..., None]).sum(1)


def _expert_parallel(rank, size, functional):
    from torch.distributed._functional_collectives import all_to_all_single_autograd
    from torch.distributed.nn.functional import all_to_all_single

    def exchange(rows, incoming, outgoing):
        if functional:
            return all_to_all_single_autograd(rows, incoming, outgoing, dist.group.WORLD)
        return all_to_all_single(rows.new_empty(sum(incoming), WIDTH), rows, incoming, outgoing, dist.group.WORLD)

    def step(model, x, y):
        (loss := F.mse_loss(model(x), y) / size).backward()
        for parameter in (*model[0].parameters(), *model[1].router.parameters()):
            dist.all_reduce(parameter.grad)
        return loss

    model, data = nn.Sequential(Block(), Mixture()), batches()
    losses, state = alone(model, data)
    state["1.experts"] = state["1.experts"].chunk(size)[rank]
    model[1] = ParallelMixture(model[1], rank, size, exchange)
    actual = train(model.npu(), share(data, rank, size), step)
    matches((over_ranks(actual, dist.ReduceOp.SUM), model.state_dict()), (losses, state))


@SIZES
@pytest.mark.parametrize("functional", [False, True], ids=["distributed.nn", "functional collectives"])
def test_expert_parallelism(ranks, size, functional):
    ranks.run(size, _expert_parallel, functional)


def _sync_batch_norm(rank, size):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 3, 1))
    data, rows = batches(3, 4, 4), {2: [13, 3], 4: [1, 9, 0, 6]}[size]
    expected = alone(model, data)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).npu()

    def step(model, x, y):
        # DDP averages over ranks, whatever their shares of the batch.
        (loss := (model(x) - y).square().sum() * size / data[0, 1].numel()).backward()
        return loss

    with torch_npu._C._OperatorLog() as log:
        losses = train(DistributedDataParallel(model, device_ids=[rank]), data.split(rows, dim=2)[rank].npu(), step)
    matches((over_ranks(losses), model.state_dict()), expected)
    assert log.events.count(("after", "aten::batch_norm_backward_elemt")) == (STEPS if rows[rank] else 0)


@SIZES
def test_sync_batch_norm_with_uneven_batches(ranks, size):
    ranks.run(size, _sync_batch_norm)
