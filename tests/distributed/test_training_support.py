"""What the package adds to DTensor, FSDP and the differentiable collectives."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close


def _attention(rank, size):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = dist.init_device_mesh("npu", (size,))
    # Query heads, key heads, the mask's shape and placement, the inputs' placement, and the result's if it is fixed.
    cases = [
        (4, 2, None, None, Shard(1), Shard(1)),
        (4, 4, (2, 1, 6, 6), Replicate(), Shard(1), Shard(1)),
        (4, 4, (4, 6, 6), Shard(0), Shard(1), Shard(1)),
        (4, 4, (2, 1, 6, 6), Shard(0), Shard(0), Shard(0)),
        (4, 4, (6, 6), Replicate(), Shard(0), Shard(0)),
        (6, 3, None, None, Shard(1), None),  # the second key head has queries on both ranks
        (4, 4, None, None, Shard(2), None),
    ]
    for heads, key_heads, mask_shape, mask_placement, placement, result in cases:
        whole = [torch.randn(2, count, 6, 8, requires_grad=True) for count in (heads, key_heads, key_heads)]
        mask = torch.randn(mask_shape) if mask_shape else None
        expected = F.scaled_dot_product_attention(*whole, mask, enable_gqa=True)
        split = [distribute_tensor(each.detach().npu(), mesh, [placement]).requires_grad_() for each in whole]
        mask = distribute_tensor(mask.npu(), mesh, [mask_placement]) if mask_shape else None
        actual = F.scaled_dot_product_attention(*split, mask, enable_gqa=True)
        assert result is None or actual.placements == (result,)
        for out in (expected, actual):
            out.square().sum().backward()
        assert_close(
            [each.full_tensor().cpu() for each in (actual, *(each.grad for each in split))],
            [expected, *(each.grad for each in whole)],
        )


def test_attention_on_dtensors(ranks):
    ranks.run(2, _attention)


def _sharded_scaler(rank, size):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    scaler = ShardedGradScaler(init_scale=8, process_group=dist.group.WORLD)
    shard = torch.zeros(1, device="npu", requires_grad=True)
    optimizer, seen = torch.optim.SGD([shard], lr=1), []
    for slope in (1, torch.inf if rank == 1 else 1, 2):
        scaler.scale(shard.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append((shard.item(), scaler.get_scale()))
    return seen


def test_an_overflow_on_one_rank_makes_all_skip_the_step(ranks):
    assert ranks.run(2, _sharded_scaler) == [[(-1, 8), (-1, 4), (-3, 4)]] * 2


def _all_gather_gradient(rank, size):
    from torch.distributed.nn.functional import _all_gather_base

    own = torch.ones(1, 2, device="npu", requires_grad=True)
    gathered = _all_gather_base(torch.empty(size, 2, device="npu"), own, dist.group.WORLD)
    gathered.backward(torch.tensor([[1.0, 2], [3, 4]]).npu() * 10**rank)
    return own.grad.tolist()


def test_gradient_of_all_gather(ranks):
    assert ranks.run(2, _all_gather_gradient) == [[[11, 22]], [[33, 44]]]
