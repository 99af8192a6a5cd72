"""The operators that have CUDA kernels run those. Their results are tested with each operator."""

import pytest
import torch

import torch_npu

pytestmark = pytest.mark.skipif(
    torch_npu._C._chosen_engine() != "cuda" or not hasattr(torch.ops.simulated_gpu, "take_launches"),
    reason="needs the simulated GPU, which lists the ATen kernels that ran",
)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="npu")


def numbers(count):
    return torch.arange(count, dtype=torch.int32, device="npu")


CALLS = {
    "npu_rms_norm": lambda: (ones(4, 16), ones(16)),
    "npu_rms_norm_backward": lambda: (ones(4, 16), ones(4, 16), ones(16), ones(4, 1, dtype=torch.float32)),
    "npu_add_rms_norm": lambda: (ones(4, 16), ones(4, 16), ones(16)),
    "npu_rotary_mul": lambda: (ones(4, 16), ones(16), ones(16)),
    "_npu_rotary_embedding": lambda: (numbers(4), ones(4, 32), ones(4, 16), 16, ones(4, 16), True),
    "npu_swiglu": lambda: (ones(4, 16),),
    "npu_swiglu_backward": lambda: (ones(4, 8), ones(4, 16)),
    "npu_dynamic_quant": lambda: (ones(4, 16),),
    "npu_moe_token_permute": lambda: (ones(4, 16), numbers(4)),
    "npu_moe_token_unpermute": lambda: (ones(4, 16), numbers(4), ones(2, 2, dtype=torch.float32)),
    "npu_moe_token_unpermute_grad": lambda: (ones(4, 16), ones(4, 16), numbers(4)),
    "_npu_reshape_and_cache_siso": lambda: (ones(4, 2, 8), ones(2, 4, 2, 8), numbers(4)),
}


def aten_kernels_of(operator, *args):
    torch.ops.simulated_gpu.take_launches()
    operator(*args)
    return {launch.split()[0] for launch in torch.ops.simulated_gpu.take_launches()}


@pytest.mark.parametrize("name", CALLS)
def test_no_aten_kernel_runs_and_no_index_is_copied(name):
    assert aten_kernels_of(getattr(torch_npu, name), *CALLS[name]()) <= {"aten::zero_", "aten::fill_"}


def test_upsampling_runs_no_aten_kernel():
    backward = torch.ops.aten._upsample_nearest_exact1d_backward
    assert not aten_kernels_of(backward, ones(1, 2, 16), [16], [1, 2, 8])


def test_an_optimizer_step_runs_no_aten_kernel():
    params, grads = ([ones(5, dtype=torch.float32) for _ in range(3)] for _ in range(2))
    assert not aten_kernels_of(torch.ops.npu._npu_sgd_step, params, grads, [], 0.1, 0.1, 0, 0, False, False)


def test_float64_takes_the_plain_definition():
    assert aten_kernels_of(torch_npu.npu_swiglu, ones(4, 16, dtype=torch.float64)) - {"aten::zero_", "aten::fill_"}
