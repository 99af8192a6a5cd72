import functools
import math
import pickle

import pytest
import torch

from torch_npu.npu.amp import GradScaler

each_optimizer = pytest.mark.parametrize(
    "make_optimizer", [torch.optim.SGD, functools.partial(torch.optim.Adam, fused=True)], ids=["sgd", "fused_adam"]
)


def train(scaler, make_optimizer, slopes, device="npu"):
    """Takes a step down each slope, and returns the weight and the scale after each."""
    weight = torch.zeros(3, device=device, requires_grad=True)
    optimizer = make_optimizer([weight], lr=0.5)
    history = []
    for slope in slopes:
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((weight[0].item(), scaler.get_scale()))
    return history


@each_optimizer
@pytest.mark.parametrize("make_scaler", [GradScaler, functools.partial(torch.amp.GradScaler, "npu")])
def test_follows_the_cpus_scaler(make_scaler, make_optimizer):
    slopes = [1, 2, math.inf, 3, math.nan, 1, 1, 1e38]
    history = train(make_scaler(8.0, 4.0, 0.25, 2), make_optimizer, slopes)
    assert history == train(torch.amp.GradScaler("cpu", 8.0, 4.0, 0.25, 2), make_optimizer, slopes, "cpu")
    assert [scale for _, scale in history] == [8, 32, 8, 8, 2, 2, 8, 2]


@each_optimizer
def test_a_static_scale_never_changes_or_skips(make_optimizer):
    history = train(GradScaler(8.0, growth_interval=1, dynamic=False), make_optimizer, [1, math.inf])
    assert [scale for _, scale in history] == [8, 8]
    assert history[0][0] == pytest.approx(-0.5)
    assert not math.isfinite(history[1][0])


def test_disabled_scaler_only_steps():
    scaler = GradScaler(enabled=False)
    assert train(scaler, torch.optim.SGD, [1]) == [(-0.5, 1)]
    assert scaler.state_dict() == {}


@each_optimizer
@pytest.mark.parametrize("unscale_first", [False, True])
def test_an_overflow_skips_the_other_optimizers_too(make_optimizer, unscale_first):
    weights = [torch.zeros(1, device=f"npu:{index}", requires_grad=True) for index in (0, 1)]
    optimizers = [make_optimizer([weight], lr=1) for weight in weights]
    scaler = GradScaler(8.0)
    torch.autograd.backward(scaler.scale([weights[0] * math.inf, weights[1]]))
    if unscale_first:
        for optimizer in reversed(optimizers):
            scaler.unscale_(optimizer)
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert ([weight.item() for weight in weights], scaler.get_scale()) == ([0, 0], 4)


def test_state_survives_saving():
    scaler = GradScaler(8.0, dynamic=False)
    train(scaler, torch.optim.SGD, [1])
    loaded = GradScaler()
    loaded.load_state_dict(scaler.state_dict())
    assert loaded.state_dict() == pickle.loads(pickle.dumps(scaler)).state_dict() == scaler.state_dict()
    assert (loaded.state_dict()["dynamic"], loaded.get_scale()) == (False, 8)
    loaded.load_state_dict(torch.amp.GradScaler("cpu", 2.0).state_dict())
    assert (loaded.state_dict()["dynamic"], loaded.get_scale()) == (True, 2)


@pytest.mark.parametrize("argument", ["growth_factor", "backoff_factor"])
def test_rejects_a_factor_of_one(argument):
    with pytest.raises(ValueError, match=argument.replace("_", " ")):
        GradScaler(**{argument: 1.0})


def test_has_no_overflow_flag():
    with pytest.raises(NotImplementedError, match="overflow flag"):
        GradScaler.get_npu_overflow_flag()
