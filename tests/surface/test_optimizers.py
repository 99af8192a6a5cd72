import copy
import io
import math

import pytest
import torch

import torch_npu
from torch_npu import optim
from torch_npu.utils import npu_combine_tensors

STEPS = 4


def stock(kind):
    def run(param, grads, **settings):
        optimizer = kind([param], **settings)
        for grad in grads:
            param.grad = grad
            optimizer.step()
        return param

    return run


def moments(grads, b1, b2):
    m = v = 0
    for step, grad in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * grad, b2 * v + (1 - b2) * grad**2
        yield step, grad, m, v


def lamb(p, grads, lr, weight_decay, adam=False):
    for _, _, m, v in moments(grads, 0.9, 0.999):
        u = m / (v.sqrt() + 1e-6) + weight_decay * p
        p = p - lr * u * (1 if adam or p.norm() == 0 or u.norm() == 0 else min(p.norm(), 10) / u.norm())
    return p


def bert(p, grads, lr, max_grad_norm, schedule=None, warmup=-1, t_total=-1):
    for step, _, m, v in moments(grads, 0.9, 0.999):
        x = (step - 1) / t_total
        later = {None: 1, "warmup_constant": 1, "warmup_linear": (x - 1) / (warmup - 1), "warmup_poly": (1 - x) ** 0.5}
        later["warmup_cosine"] = math.cos(math.pi * x / 2) ** 2
        p = p - lr * (x / warmup if schedule and x < warmup else later[schedule]) * (m / (v.sqrt() + 1e-6) + 0.01 * p)
    return p


def adamp(p, grads, lr, weight_decay, delta, nesterov):
    for step, g, m, v in moments(grads, 0.9, 0.999):
        u, ratio = (0.9 * m + 0.1 * g if nesterov else m) / ((v / (1 - 0.999**step)).sqrt() + 1e-8), 1
        for rows in (len(p), 1) if p.dim() > 1 and p.numel() else ():
            a, b, c = (each.reshape(rows, -1) for each in (p, g, u))
            if torch.cosine_similarity(a, b).abs().max() < delta / a.shape[1] ** 0.5:
                u, ratio = (c - a * ((a * c).sum(1) / (a * a).sum(1))[:, None]).view(p.shape), 0.1
                break
        p = p * (1 - lr * weight_decay * ratio) - lr / (1 - 0.9**step) * u
    return p


def tensorflow(p, grads, lr, weight_decay, momentum=0, centered=False, decoupled_decay=False, lr_in_momentum=True):
    square, mean, velocity = 1, 0, 0
    for g in grads:
        p, g = (p * (1 - weight_decay), g) if decoupled_decay else (p, g + weight_decay * p)
        square, mean = 0.9 * square + 0.1 * g**2, 0.9 * mean + 0.1 * g
        velocity = momentum * velocity + g / (square - centered * mean**2 + 1e-10).sqrt()
        p = p - lr * velocity
    return p


DECAY = {"lr": 0.05, "weight_decay": 0.1}
CENTERED = DECAY | {"momentum": 0.8, "centered": True}
SCHEDULED = {"lr": 0.05, "max_grad_norm": -1, "warmup": 0.3, "t_total": 5}
CASES = [
    (optim.NpuFusedSGD, stock(torch.optim.SGD), {"lr": 0.1}),
    (optim.NpuFusedSGD, stock(torch.optim.SGD), DECAY | {"momentum": 0.9, "dampening": 0.3}),
    (optim.NpuFusedSGD, stock(torch.optim.SGD), DECAY | {"momentum": 0.9, "nesterov": True}),
    (optim.NpuFusedAdam, stock(torch.optim.Adam), DECAY | {"amsgrad": True, "betas": (0.8, 0.5)}),
    (optim.NpuFusedAdamW, stock(torch.optim.AdamW), DECAY),
    (optim.NpuFusedAdadelta, stock(torch.optim.Adadelta), DECAY | {"eps": 0.01}),
    (optim.NpuFusedRMSprop, stock(torch.optim.RMSprop), DECAY),
    (optim.NpuFusedRMSprop, stock(torch.optim.RMSprop), CENTERED),
    (optim.NpuFusedRMSpropTF, tensorflow, DECAY | {"decoupled_decay": True}),
    (optim.NpuFusedRMSpropTF, tensorflow, CENTERED),
    (optim.NpuFusedRMSpropTF, tensorflow, CENTERED | {"lr_in_momentum": False}),
    (optim.NpuFusedLamb, lamb, DECAY),
    (optim.NpuFusedLamb, lamb, DECAY | {"adam": True}),
    (optim.NpuFusedBertAdam, bert, {"lr": 0.05, "max_grad_norm": -1}),
    *[
        (optim.NpuFusedBertAdam, bert, SCHEDULED | {"schedule": f"warmup_{name}"})
        for name in ("constant", "cosine", "linear", "poly")
    ],
    *[(optim.NpuFusedAdamP, adamp, DECAY | {"delta": delta, "nesterov": delta > 1}) for delta in (0.1, 1, 10)],
]
each_case = pytest.mark.parametrize(("kind", "reference", "settings"), CASES)


@pytest.fixture(autouse=True)
def _no_findings():
    with torch_npu.check.mode("error"):
        yield


def train(optimizer, params, grads):
    for step in zip(*grads, strict=True):
        for param, grad in zip(params, step, strict=True):
            param.grad = torch.empty_like(param).copy_(grad)
        optimizer.step()


@each_case
def test_steps_follow_the_reference(kind, reference, settings):
    """The last parameter has gaps, so it takes the plain definition."""
    starts = [torch.randn(shape) for shape in [(9, 1037), (), (0, 3), (7, 5), (6, 5)]]
    grads = [torch.randn(STEPS, *start.shape) for start in starts]
    params = [*(start.npu() for start in starts[:3]), starts[3].T.contiguous().npu().T]
    params.append(torch.zeros(6, 10).npu()[:, ::2].copy_(starts[4]))
    train(kind([{"params": params[:2]}, {"params": params[2:]}], **settings), params, grads)
    for param, start, history in zip(params, starts, grads, strict=True):
        expected = reference(start.double(), history.double(), **settings)
        torch.testing.assert_close(param.cpu(), expected.float(), rtol=1e-4, atol=1e-4)


@each_case
def test_checkpoints_and_copies_resume_exactly(kind, reference, settings):
    params = [torch.randn(5, 3).npu(), torch.randn(4).half().npu()]
    grads = [torch.rand(STEPS, *param.shape) + 1 for param in params]
    first = kind(params, **settings)
    train(first, params, [each[:2] for each in grads])
    torch.save(first.state_dict(), file := io.BytesIO())
    loaded = kind([param.clone() for param in params], **settings | {"lr": 9.0})
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    optimizers = [first, loaded, copy.deepcopy(first)]
    for optimizer in optimizers:
        train(optimizer, optimizer.param_groups[0]["params"], [each[2:] for each in grads])
    for optimizer in optimizers[1:]:
        torch.testing.assert_close(optimizer.param_groups[0]["params"], params, rtol=0, atol=0)


def test_a_checkpoint_of_torch_optim_loads_and_a_late_parameter_counts_its_own_steps():
    theirs, grads = [torch.randn(5), torch.randn(3)], [torch.randn(3, 5), torch.randn(3, 3)]
    reference = torch.optim.AdamW(theirs, **DECAY)
    train(reference, theirs[:1], grads[:1])
    ours = [param.npu() for param in theirs]
    optimizer = optim.NpuFusedAdamW(ours)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    train(reference, theirs, grads)
    train(optimizer, ours, grads)
    torch.testing.assert_close(ours, theirs, check_device=False)


def test_each_of_many_parameters_is_updated_once():
    params = with_gradients(*(torch.tensor(float(value)) for value in range(153)))
    optim.NpuFusedSGD(params, lr=1).step()
    assert [param.item() for param in params] == [1 - value for value in range(153)]


def test_one_call_updates_many_parameters_of_any_size_and_alignment():
    sizes = [index * 37 % 301 for index in range(150)]
    flat, grad = torch.randn(sum(sizes) + 1), torch.randn(sum(sizes))
    ours, momentum = flat.npu(), torch.ones_like(grad, device="npu")
    lists = (each.split(sizes) for each in (ours[:-1], grad.npu(), momentum))
    torch.ops.npu._npu_sgd_step(*lists, 0.5, 0, 0.25, 0, False, False)
    torch.testing.assert_close(momentum.cpu(), grad + 0.25)
    torch.testing.assert_close(ours.cpu(), torch.cat([flat[:-1] - 0.5 * (grad + 0.25), flat[-1:]]))


def with_gradients(*grads):
    params = [torch.ones_like(grad).npu().requires_grad_() for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.npu()
    return params


@pytest.mark.parametrize(("order", "limit"), [(2, 1), (1, 1), (math.inf, 0.5), (2, 100)])
def test_clipping_and_zeroing(order, limit):
    grads = [torch.randn(7, 3), torch.randn(5).half(), torch.empty(0)]
    params = with_gradients(*grads)
    optimizer = optim.NpuFusedSGD(params, lr=1)
    norm = torch.cat([grad.flatten().double() for grad in grads]).norm(order).item()
    assert optimizer.clip_grad_norm_fused_(limit, order).item() == pytest.approx(norm)
    for param, grad in zip(params, grads, strict=True):
        torch.testing.assert_close(param.grad.cpu(), grad * min(limit / norm, 1))
    optimizer.zero_grad()
    assert not any(param.grad.cpu().any() for param in params)
    with pytest.raises(ValueError, match="set_to_none"):
        optimizer.zero_grad(set_to_none=True)


@pytest.mark.parametrize(
    ("kind", "settings"), [(optim.NpuFusedLamb, {"use_global_grad_norm": True}), (optim.NpuFusedBertAdam, {"lr": 1})]
)
def test_built_in_clipping(kind, settings):
    params = with_gradients(torch.tensor([3.0]), torch.tensor([4.0]))
    optimizer = kind(params, **settings)
    optimizer.step()
    assert [optimizer.state[param]["exp_avg"].item() for param in params] == pytest.approx([0.06, 0.08], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_scaler_unscales_and_skips_an_overflow(dtype):
    param = torch.ones(3, dtype=dtype).npu().requires_grad_()
    optimizer, scaler = optim.NpuFusedSGD([param], lr=0.25), torch.npu.amp.GradScaler(init_scale=8)
    for factor in (2, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(param.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert param.tolist() == [0.25] * 3 and scaler.get_scale() == 4


def test_a_step_spoils_a_graph_that_saved_the_parameter():
    [param] = with_gradients(torch.ones(3))
    loss = (param * param).sum()
    optim.NpuFusedAdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_updates_flat_tensors_even_after_gradients_are_replaced():
    class Summing(optim.NpuFusedOptimizerBase):
        def _maybe_init_combined_states(self):
            self.combined_param_states_indexed_by_group = [
                npu_combine_tensors([self.state[p].setdefault("sum", torch.zeros_like(p)) for p in floats])
                for floats, _ in self.params_lists_indexed_by_group
            ]
            self.is_states_combined = True

        def _group_step(self, index):
            total = self.combined_param_states_indexed_by_group[index]
            total += self.combined_grads_indexed_by_group[index][0]
            self.combined_params_indexed_by_group[index][0].sub_(total, alpha=self.param_groups[index]["lr"])

    params = with_gradients(torch.ones(2, 3), torch.ones(4), torch.ones(1))
    optimizer = Summing([{"params": params[:2]}, {"params": params[2:], "lr": 2}], {"lr": 1})
    optimizer.step()
    train(optimizer, params, [torch.full((1, *param.shape), 3.0) for param in params])
    flat, halves = optimizer.get_combined_params()
    assert halves is None and flat.tolist() == [-4] * 10 + [-9] and params[2].item() == -9


def test_refusals():
    params = with_gradients(torch.ones(3), torch.ones(3, dtype=torch.bfloat16))
    with pytest.raises(TypeError, match="float32 or float16"):
        optim.NpuFusedAdam(params).step()
    assert params[0].tolist() == [1] * 3
    for settings in ({"lr": -1}, {"betas": (0.9, 1)}, {"eps": math.nan}):
        with pytest.raises(ValueError, match=f"NpuFusedAdamW: Invalid {next(iter(settings))}"):
            optim.NpuFusedAdamW(params, **settings)
    x = torch.ones(3).npu()
    for grads, message in [([], "grads to have 1 tensors"), ([x[:2]], "grads to have shape"), ([x.half()], "Float")]:
        with pytest.raises(RuntimeError, match=message):
            torch_npu._npu_sgd_step([x], grads, [], 1, 0, 0, 0, False, False)
