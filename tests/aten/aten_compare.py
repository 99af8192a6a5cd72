"""Runs one call on the CPU and on npu, and decides whether they match.

Results, gradients and the arguments after the call are compared. Each tensor must have the CPU's shape, dtype and
layout. With `torch.testing.assert_close`'s default tolerance, its values are one of:

- close: within the tolerance of the CPU's.
- as accurate: no further from the CPU's fp64 result than the tolerance plus the CPU's largest error in that tensor.
  Our kernels round once where the CPU's half kernels round at every step, so two right answers can differ.
- within noise: the same with twice the CPU's largest error in any of the call's results, or any of its gradients.
  Two chains of roundings in different orders, such as a recurrent layer's, are equally good but each wins by luck in
  some small tensor.

Random calls cannot be compared by value. They must instead repeat under a seed and leave the CPU's generator alone.
"""

import contextlib
import copy
import enum
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves, tree_map


class Match(enum.IntEnum):
    """How a call matched. An entry is described by the largest of its calls'."""

    CLOSE = 0
    AS_ACCURATE = 1
    WITHIN_NOISE = 2
    RANDOM = 3
    UNINITIALISED = 4


@dataclass
class Call:
    label: str
    function: Callable
    args: tuple
    kwargs: dict
    to_loss: Callable = lambda outputs: outputs  # the part of the outputs whose gradient is well defined
    gradients: bool = True
    defined: bool = True  # false if the results are uninitialised memory


def _names_npu(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("npu")


def place(tree, device, widen=None):
    """Copies `tree` with whatever is on npu moved to `device`, and the dtype `widen` replaced by fp64.

    Strides and offsets are kept, and so is which tensors share memory or are one object.
    """
    copies = {}

    def move(tensor):
        moved = tensor.detach().to(device if tensor.is_npu else tensor.device, copy=True)
        return moved.double() if moved.dtype == widen else moved

    def copy_tensor(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return move(tensor)
        storage = tensor.untyped_storage()
        key = (storage._cdata, tensor.dtype)
        if key not in copies:
            copies[key] = move(tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0))
        return copies[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def copy_leaf(leaf):
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in copies:
                copies[id(leaf)] = copy_tensor(leaf).requires_grad_(leaf.requires_grad)
            return copies[id(leaf)]
        if isinstance(leaf, nn.Module):
            module = copy.deepcopy(leaf).to(device)
            return module.double() if widen else module
        if _names_npu(leaf):
            return device
        return torch.float64 if widen is not None and leaf is widen else leaf

    return tree_map(copy_leaf, tree)


def _tensors(tree):
    for leaf in tree_leaves(tree):
        if isinstance(leaf, nn.Module):
            yield from (*leaf.parameters(), *leaf.buffers())
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def _weighted_sum(output, dtype):
    """Weighs each element differently, with numbers that every dtype holds exactly."""
    output = output if output.layout == torch.strided else output.to_dense()
    output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
    weights = torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(0)) / 16
    return (output * weights.to(output.dtype).to(output.device)).sum(dtype=dtype)


def _run(call, device, widen=None, backward=True):
    """Returns the call's named results, and whether it drew from the CPU's generator."""
    args, kwargs = place((call.args, call.kwargs), device, widen)
    inputs = list(_tensors((args, kwargs)))
    torch.default_generator.manual_seed(0)
    torch.npu.manual_seed(0)
    before = torch.get_rng_state()
    # The samples of some factories name no device.
    with torch.set_grad_enabled(call.gradients), contextlib.nullcontext() if inputs else torch.device(device):
        outputs = call.function(*args, **kwargs)
    results = {f"result {i}": leaf for i, leaf in enumerate(tree_leaves(outputs))}
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    if backward and call.gradients and sources:
        ends = [tensor for tensor in _tensors(call.to_loss(outputs)) if tensor.requires_grad]
        if ends:
            gradients = torch.autograd.grad(
                [_weighted_sum(end, end.dtype.to_real()) for end in ends], sources, allow_unused=True
            )
            results |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    results |= {f"argument {i}": tensor for i, tensor in enumerate(inputs)}
    return results, not torch.equal(before, torch.get_rng_state())


def _check_form(name, got, want, may_be_on_host):
    if not isinstance(want, torch.Tensor):
        assert type(got) is type(want), f"{name}: expected {want!r}, but got {got!r}"
        return
    assert isinstance(got, torch.Tensor), f"{name}: expected a tensor, but got {got!r}"
    for attribute in ("shape", "dtype", "layout", "requires_grad"):
        ours, theirs = getattr(got, attribute), getattr(want, attribute)
        assert ours == theirs, f"{name}: expected {attribute} {theirs}, but got {ours}"
    assert got.is_npu or may_be_on_host, f"{name} is on {got.device}"


def _on_host(value):
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _assert_close(name, got, want, **tolerances):
    if isinstance(want, (torch.Tensor, float, complex)):
        torch.testing.assert_close(
            _on_host(got), _on_host(want), equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerances
        )
    else:
        assert got == want, f"{name}: expected {want!r}, but got {got!r}"


def _widened(tensor):
    return _on_host(tensor).to_dense().to(torch.promote_types(tensor.dtype, torch.float64))


def _cpu_errors(expected, exact):
    """The CPU's largest finite error in each floating-point tensor."""
    return {
        name: (_widened(want) - _widened(exact[name])).abs().nan_to_num(nan=0, posinf=0).max().item()
        for name, want in expected.items()
        if isinstance(want, torch.Tensor) and (want.is_floating_point() or want.is_complex()) and want.numel() > 0
        if isinstance(exact.get(name), torch.Tensor) and exact[name].shape == want.shape
    }


def _match_by_accuracy(name, got, expected, exact):
    errors = _cpu_errors(expected, exact)
    if name not in errors:
        return None
    noise = max(error for other, error in errors.items() if other.split()[0] == name.split()[0])
    rtol, atol = default_tolerances(got.dtype)
    close = torch.isclose(_widened(got), _widened(expected[name]), rtol, atol, equal_nan=True)
    for match, allowance in ((Match.AS_ACCURATE, errors[name]), (Match.WITHIN_NOISE, 2 * noise)):
        if (close | torch.isclose(_widened(got), _widened(exact[name]), rtol, atol + allowance)).all():
            return match
    return None


def _run_on_cpu(call, widen=None):
    """Also returns whether the CPU has the gradient. The results are None if it refuses the call."""
    for backward in (True, False):
        with contextlib.suppress(Exception):
            return *_run(call, "cpu", widen, backward), backward
    return None, False, False


def compare(call, dtype):
    """Returns how the call matched, or None if the CPU cannot run it. Raises if it does not match."""
    expected, random, backward = _run_on_cpu(call)
    if expected is None:
        return None
    actual, used_cpu_generator = _run(call, "npu:0", backward=backward)
    assert actual.keys() == expected.keys(), f"expected {list(expected)}, but got {list(actual)}"

    given = tree_leaves((call.args, call.kwargs))
    asks_for_host = any(isinstance(leaf, (str, torch.device)) and str(leaf) == "cpu" for leaf in given)
    tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
    some_on_host = any(tensor.is_cpu for tensor in tensors)
    all_on_host = asks_for_host or (some_on_host and not any(tensor.is_npu for tensor in tensors))
    for name, want in expected.items():
        # A PackedSequence keeps its batch sizes on the host, and returns them.
        is_index = isinstance(want, torch.Tensor) and want.dtype == torch.int64
        _check_form(name, actual[name], want, all_on_host or (some_on_host and (is_index or "result" not in name)))
    assert all_on_host or not used_cpu_generator, "drew from the CPU's generator"

    if not call.defined:
        return Match.UNINITIALISED
    if random:
        for name, again in _run(call, "npu:0", backward=backward)[0].items():
            _assert_close(f"{name} under the same seed", again, actual[name], rtol=0, atol=0)
        return Match.RANDOM

    worst, exact = Match.CLOSE, None
    for name, want in expected.items():
        try:
            _assert_close(name, actual[name], want)
        except AssertionError:
            exact = exact or _run_on_cpu(call, widen=dtype)[0] or {}
            match = _match_by_accuracy(name, actual[name], expected, exact)
            if match is None:
                raise
            worst = max(worst, match)
    return worst
