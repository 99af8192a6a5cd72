"""The skeleton of our own optimizers. One operator call updates many tensors where they lie, so none is combined."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT, required

from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

Group = dict[str, Any]

REQUIRED: Any = required

# Some updates have temporaries as large as their batch.
_BATCH_SIZE = 64


@dataclasses.dataclass
class Batch:
    """Parameters of one group and device that have taken equally many steps."""

    step: int  # the one being taken, from 1
    params: list[torch.Tensor]
    grads: list[Any]
    states: list[dict[str, Any]]

    def state(
        self, name: str, needed: object = True, initial: Callable[[torch.Tensor], torch.Tensor] = torch.zeros_like
    ) -> list[torch.Tensor]:
        if not needed:
            return []
        for param, state in zip(self.params, self.states, strict=True):
            if state.get(name) is None:
                state[name] = initial(param)
        return [state[name] for state in self.states]


class BatchedOptimizer(NpuFusedOptimizerBase):
    # Settings that upstream keeps outside the parameter groups.
    _attributes: tuple[str, ...] = ()

    def __init__(self, params: ParamsT, non_negative: str, **defaults: Any) -> None:
        for name in non_negative.split():
            self._require(name, defaults[name], defaults[name] is REQUIRED or defaults[name] >= 0, "at least 0")
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}

    def _require(self, name: str, value: object, holds: object, expected: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: Invalid {name}: expected {expected}, but got {value!r}")

    def _require_betas(self, betas: tuple[float, float], name: str = "betas") -> None:
        self._require(name, betas, len(betas) == 2 and all(0 <= beta < 1 for beta in betas), "two numbers in [0, 1)")

    def _steps_taken(self, state: dict[str, Any]) -> int:
        return int(state.get("step", 0))  # a tensor in torch.optim's checkpoints

    def _count_step(self, batch: Batch) -> None:
        for state in batch.states:
            state["step"] = batch.step

    def _prepare(self) -> None:
        """Work on the gradients of more than one batch."""

    def _update(self, group: Group, batch: Batch) -> None:
        raise NotImplementedError

    def _step_all_groups(self) -> None:
        groups = [(group, self._params_by_dtype(group)) for group in self.param_groups]  # refuses before any update
        self._prepare()
        for group, lists in groups:
            alike = collections.defaultdict(list)
            for params in lists:
                for param in params:
                    state = self.state[param]
                    alike[param.get_device(), self._steps_taken(state)].append((param, param.grad, state))
            for (_, taken), rows in alike.items():
                for start in range(0, len(rows), _BATCH_SIZE):
                    params, grads, states = map(list, zip(*rows[start : start + _BATCH_SIZE], strict=True))
                    batch = Batch(taken + 1, params, grads, states)
                    self._update(group, batch)
                    self._count_step(batch)
                    torch.autograd.graph.increment_version(params)


def adam_step(
    batch: Batch,
    betas: tuple[float, float],
    eps: float,
    step_size: float,
    *,
    weight_decay: float = 0,
    shrink: float = 1,
    corrects_root: bool = True,
    amsgrad: bool = False,
    nesterov: bool = False,
    into: list[torch.Tensor] | None = None,
) -> None:
    """Updates the moments m and v, then p = p * shrink - step_size * m / (sqrt(v) + eps), or likewise `into`."""
    torch.ops.npu._npu_adam_step.default(
        batch.params if into is None else into,
        batch.grads,
        batch.state("exp_avg"),
        batch.state("exp_avg_sq"),
        batch.state("max_exp_avg_sq", amsgrad),
        float(step_size),
        weight_decay,
        float(shrink),
        *betas,
        (1 - betas[1] ** batch.step) ** 0.5 if corrects_root else 1,
        eps,
        bool(nesterov),
    )


def corrected_rate(group: Group, batch: Batch) -> float:
    """The learning rate over the first moment's bias correction."""
    return float(group["lr"] / (1 - group["betas"][0] ** batch.step))
