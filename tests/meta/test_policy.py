"""The values of docs/dry-runs.md."""

import io
import random

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import torch_npu

LARGE = 2**26
each_size = pytest.mark.parametrize("size", [6, LARGE])


def unknown(*shape):
    return torch.randn(shape, device="npu")


@each_size
def test_floats_are_one_and_reported(size, assumed):
    loss = F.mse_loss(unknown(size), unknown(size))
    assert assumed() == []
    assert loss.item() == 1
    assert assumed() == ["assumed-value"]
    assert unknown(size)[:2].tolist() == [1, 1]
    assert assumed() == ["assumed-value"]


@pytest.mark.parametrize("mode", ["off", "warn", "error"])
def test_a_read_warns_in_every_mode(mode, assumed):
    with torch_npu.check.mode(mode), pytest.warns(torch_npu.check.CheckWarning, match="no data.*not a result"):
        float(unknown(3).sum())


@each_size
def test_checks_of_health_pass(size):
    x = unknown(size)
    assert torch.isfinite(x).all()
    assert torch.isfinite(x.sum())
    assert not torch.isnan(x).any()
    assert not torch.isinf(x.half()).any()
    assert torch.equal(x, x.clone())
    assert (x > 0).sum().item() > 0


def test_scalars_keep_their_arithmetic_as_assumptions(assumed):
    total = torch.zeros((), device="npu")
    for _ in range(3):
        total += unknown(5).mean() / 2
    assert total.item() == 1.5
    assert assumed() == ["assumed-value"]


def test_small_integers_are_exact_and_not_reported(assumed):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).npu()
    lengths = mask.sum(1, dtype=torch.int32)
    assert F.pad(lengths.cumsum(0), (1, 0)).tolist() == [0, 2, 3]
    assert mask.flatten().nonzero().flatten().tolist() == [0, 1, 3]
    assert unknown(2, 3, LARGE // 8)[mask.bool()].shape == (3, LARGE // 8)
    assert torch.arange(2, device="npu").repeat_interleave(lengths).tolist() == [0, 0, 1]
    with pytest.raises(IndexError):
        lengths[torch.tensor([7]).npu()]
    assert lengths.resize_(3)[:2].tolist() == [2, 1]
    assert assumed() == []


def test_random_integer_programs_are_exact_or_reported(assumed):
    steps = [
        lambda a, b: a.add_(b),
        lambda a, b: a * b % 7,
        lambda a, b: a[1:].copy_(b[:-1].clone()).new_full((8,), 3),
        lambda a, b: a[::2].fill_(5).repeat(2),
        lambda a, b: torch.where(a > b, a, b.flip(0)),
        lambda a, b: torch.sort(a, stable=True, out=(b.new_empty(0), b.new_empty(0)))[1],
        lambda a, b: a.index_put_((b.remainder(8)[:1],), b[:1].clone()),
        lambda a, b: (a.float() * 1.5).long(),
        lambda a, b: a[2:4].copy_(b[:2].float() + 3).repeat(4),
    ]
    chooser, exact = random.Random(0), 0
    for _ in range(150):
        real = [torch.randint(9, (8,)) for _ in range(3)]
        dry = [each.npu() for each in real]
        for _ in range(4):
            step, (a, b, to) = chooser.choice(steps), chooser.sample(range(3), 3)
            real[to], dry[to] = step(real[a], real[b]).clone(), step(dry[a], dry[b]).clone()
        for ours, theirs in zip(dry, real, strict=True):
            values = ours.tolist()
            if not assumed():
                assert values == theirs.tolist()
                exact += 1
    assert 150 < exact < 450


def test_a_new_tensor_inherits_nothing(assumed):
    address = torch.tensor([7, 8]).npu().data_ptr()
    fresh = torch.empty(2, dtype=torch.long, device="npu")
    assert (fresh.data_ptr(), fresh.tolist(), assumed()) == (address, [0, 0], ["assumed-value"])


@each_size
def test_unknown_selections_select_everything(size, assumed):
    x = unknown(size // 2, 2)
    for selected, shape in [
        (lambda: (x < 0).nonzero(), (size, 2)),
        (lambda: torch.nonzero(x, out=x.new_empty(0, dtype=torch.long)), (size, 2)),
        (lambda: x[x < 0], (size,)),
        (lambda: x[:, x[0] < 0], (size // 2, 2)),
        (lambda: x.masked_select(x[0] < 0), (size,)),
        (lambda: x.unique(), (size,)),
        (lambda: x.unique(dim=0, return_inverse=True)[1], (size // 2,)),
        (lambda: x.unique_consecutive(return_counts=True)[1], (size,)),
        (lambda: x.argmax(1).bincount(minlength=2), (2,)),
    ]:
        assert selected().shape == shape
        assert assumed() == ["assumed-shape"]


@each_size
def test_masks_have_gradients(size):
    x = unknown(size).requires_grad_()
    y = x * 2
    y[y < 0] = 0
    (y[y > 0].sum() + y.masked_select(y > 1).sum()).backward()
    assert x.grad.shape == x.shape


@each_size
def test_indices_are_in_range(size):
    x = unknown(size // 2, 2)
    for indices in (x.argmax(1), x.topk(2).indices, x.abs().multinomial(1)):
        assert 0 <= indices.min().item() <= indices.max().item() < 2


def test_factorisations_succeed():
    assert torch.linalg.inv(unknown(3, 3)).shape == torch.linalg.cholesky(unknown(3, 3)).shape


def test_printing_shows_no_values(assumed):
    text = repr(torch.ones(2, 3, dtype=torch.half, device="npu"))
    assert text == "tensor(<no data>, size=(2, 3), device='npu:0', dtype=torch.float16)"
    assert assumed() == ["assumed-output"]
    assert repr(torch.ones(1)) == "tensor([1.])"


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_checkpoint_is_not_replaced(save, tmp_path, assumed):
    path = tmp_path / "weights"
    save({"weight": torch.tensor([2.0])}, path)
    real = path.read_bytes()
    assert assumed() == []
    save({"step": torch.tensor(1), "weight": unknown(LARGE)}, path)
    assert path.read_bytes() == real
    assert assumed() == ["assumed-output"]


def test_saving_to_memory_works(assumed):
    torch.save(unknown(3), buffer := io.BytesIO())
    assert assumed() == ["assumed-value"]
    assert torch.load(io.BytesIO(buffer.getvalue())).device.type == "npu"


def test_a_gradient_scaler_steps():
    weight = torch.nn.Parameter(unknown(LARGE))
    optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler("npu")
    for _ in range(2):
        scaler.scale(weight.square().mean()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
    assert (optimizer.state[weight]["step"], scaler.get_scale()) == (2, 65536)
