"""The devices' default random generators."""

from collections.abc import Iterable

import torch

from torch_npu import _C
from torch_npu.npu.utils import _Device, _existing_index, device_count

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

# One for every possible device, so that seeding does not depend on the device count.
_generators = tuple(_C._default_generators())


def get_rng_state(device: _Device = "npu") -> torch.Tensor:
    """Sixteen bytes on the CPU: the seed and the offset."""
    return _generators[_existing_index(device)].get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: _Device = "npu") -> None:
    _generators[_existing_index(device)].set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def _get_rng_state_offset(device: _Device = "npu") -> int:
    return _generators[_existing_index(device)].get_offset()


def _set_rng_state_offset(offset: int, device: _Device = "npu") -> None:
    _generators[_existing_index(device)].set_offset(offset)


def manual_seed(seed: int) -> None:
    """Seeds the current device."""
    _generators[_C._current_device()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    """Seeds the current device at random."""
    _generators[_C._current_device()].seed()


def seed_all() -> None:
    """Gives all devices one random seed."""
    manual_seed_all(_generators[0].seed())


def initial_seed() -> int:
    return _generators[_C._current_device()].initial_seed()
