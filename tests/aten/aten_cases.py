"""PyTorch's OpInfo and module_db samples as calls that can be replayed on either device.

Only the sweep's worker imports this: PyTorch's test library changes global settings.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.testing._utils
from aten_compare import Call, place
from torch.utils._pytree import tree_map

# The samples of random operators would restore the generators' state, which is how the sweep recognises them.
torch.testing._utils.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.testing._internal.common_modules import module_db  # noqa: E402

DEVICE = "npu:0"
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
VARIANT_SAMPLES = 3  # how many samples of an entry are also run in place and with out=


@dataclass
class Entry:
    suite: str
    name: str
    supports: Callable  # (dtype) -> whether the CPU has it
    calls: Callable  # (dtype, limit) -> the calls made from the first `limit` samples


def _into_empty_outputs(operator, *args, **kwargs):
    outputs = tree_map(lambda result: result.new_empty(0), operator(*args, **kwargs))
    operator(*args, **kwargs, out=outputs)
    return outputs


def _operator_calls(info, dtype, limit):
    differentiable = dtype in info.supported_backward_dtypes("cpu")
    samples = info.sample_inputs(DEVICE, dtype, requires_grad=differentiable, set_seed=False)
    for index, sample in enumerate(itertools.islice(samples, limit)):
        call = partial(
            Call,
            args=(sample.input, *sample.args),
            kwargs=sample.kwargs,
            defined=not getattr(info, "has_nondeterministic_output", "empty" in info.name),
        )
        yield call(f"sample {index}", info.op, to_loss=sample.output_process_fn_grad)
        if index < VARIANT_SAMPLES and info.inplace_variant and not sample.broadcasts_input:
            yield call(f"sample {index} in place", info.inplace_variant, gradients=False)
        if index < VARIANT_SAMPLES and info.supports_out:
            yield call(f"sample {index} with out=", partial(_into_empty_outputs, info.op), gradients=False)


def _sparse_calls(info, dtype, limit):
    for layout in filter(info.supports_sparse_layout, SPARSE_LAYOUTS):
        differentiable = dtype in info.supported_backward_dtypes("cpu")
        for index, sample in enumerate(itertools.islice(_sparse_samples(info, layout, dtype), limit)):
            args = (sample.input.detach().requires_grad_(differentiable), *sample.args)
            yield Call(f"{layout} sample {index}", info.op, args, sample.kwargs)


def _sparse_samples(info, layout, dtype):
    """An entry's own sparse samples, else its dense ones with the input converted."""
    with contextlib.suppress(NotImplementedError):
        return (yield from getattr(info, f"sample_inputs_{str(layout).removeprefix('torch.')}")(DEVICE, dtype))
    blocksize = (1, 1) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    for sample in info.sample_inputs(DEVICE, dtype, set_seed=False):
        if not isinstance(sample.input, torch.Tensor):
            continue
        if sample.input.layout == torch.strided and (layout == torch.sparse_coo or sample.input.dim() == 2):
            sample.input = sample.input.to_sparse(layout=layout, blocksize=blocksize)
        if sample.input.layout == layout:
            yield sample


def _forward(module, *args, **kwargs):
    return module(*args, **kwargs)


def _module_calls(info, dtype, limit):
    for training in (True, False):
        samples = info.module_inputs_func(info, device=DEVICE, dtype=dtype, requires_grad=True, training=training)
        for index, sample in enumerate(itertools.islice(samples, limit)):
            if sample.forward_input is None:
                continue
            made_from, given = sample.constructor_input, sample.forward_input
            args, kwargs = place((made_from.args, made_from.kwargs), "cpu")
            module = info.module_cls(*args, **kwargs).to(dtype).train(training)
            if info.is_lazy:  # or each device would draw its own parameters
                args, kwargs = place((given.args, given.kwargs), "cpu")
                module(*args, **kwargs)
            call = partial(Call, function=_forward, args=(copy.deepcopy(module), *given.args), kwargs=given.kwargs)
            if training or info.train_and_eval_differ:
                yield call(f"{'train' if training else 'eval'} sample {index}")
            if not training:  # the transformer modules' fast paths need this
                yield call(f"no_grad sample {index}", gradients=False)


def entries():
    for info in op_db:
        supports = partial(info.supports_dtype, device_type="cpu")
        yield Entry("OpInfo", info.full_name, supports, partial(_operator_calls, info))
        if any(map(info.supports_sparse_layout, SPARSE_LAYOUTS)):
            yield Entry("sparse OpInfo", info.full_name, supports, partial(_sparse_calls, info))
    for info in module_db:
        # Few declare the half types, though most work in them. The CPU's refusals show which do not.
        yield Entry("module_db", info.name, lambda dtype: dtype.is_floating_point, partial(_module_calls, info))
