import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DRAWS = [
    lambda: torch.rand(64, device="npu"),
    lambda: torch.randn(64, device="npu"),
    lambda: torch.randperm(64, device="npu"),
    lambda: torch.randint(1000, (64,), device="npu"),
    lambda: torch.ones(64, device="npu").multinomial(32),
    lambda: F.dropout(torch.ones(64, device="npu")),
    lambda: F.rrelu(-torch.ones(64, device="npu"), training=True),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_the_device_generator_and_leave_the_cpu_one_alone(draw):
    host_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first, second)
    torch.npu.set_rng_state(state)
    assert torch.equal(draw(), first) and torch.equal(draw(), second)


def test_samples_are_well_distributed():
    normal = torch.randn(200_000, device="npu")
    assert abs(normal.mean().item()) < 0.01 and abs(normal.std().item() - 1) < 0.01
    firsts = torch.cat([torch.rand(1, device="npu") for _ in range(2000)])
    assert abs(firsts.mean().item() - 0.5) < 0.03
    dropped = F.dropout(torch.ones(100_000, device="npu"), 0.75)
    assert dropped.unique().tolist() == [0, 4] and abs(dropped.mean().item() - 1) < 0.03


def test_all_64_bits_of_the_seed_count():
    low, high = (torch.Generator("npu").manual_seed(seed) for seed in (5, 5 + 2**32))
    assert not torch.equal(torch.rand(8, device="npu", generator=low), torch.rand(8, device="npu", generator=high))


def test_state_is_a_seed_and_an_offset():
    torch.npu.manual_seed(7)
    torch.rand(3, device="npu")
    state = torch.npu.get_rng_state()
    assert state.view(torch.int64).tolist() == [7, 4] and torch.npu.initial_seed() == 7
    assert torch.npu.default_generators[1].get_offset() == 0 and len(torch.npu.default_generators) == 2
    torch.npu.set_rng_state(state[:8])
    assert torch.npu.get_rng_state().view(torch.int64).tolist() == [7, 0]
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        torch.npu.set_rng_state(state[:9])
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.npu.set_rng_state(torch.tensor([7, 3]).view(torch.uint8))


def test_generators_belong_to_their_device_type():
    with pytest.raises(RuntimeError, match="device"):
        torch.rand(2, device="npu", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device"):
        torch.rand(2, generator=torch.Generator("npu"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_devices_samples(reentrant):
    x = torch.ones(256, device="npu:1", requires_grad=True)
    y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 256
