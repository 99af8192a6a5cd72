"""Where the suite must allow for the engine that it runs on."""

import torch

import torch_npu

ENGINE = torch_npu._C._chosen_engine()
SIMULATED = hasattr(torch.ops.simulated_gpu, "take_launches")


def equals_host(actual, expected):
    """Whether a result of the device is the CPU's: to the bit on the CPU engine, which runs the CPU's kernels.

    A GPU sums in other orders and has other transcendental functions, so its floats get PyTorch's default tolerances.
    """
    actual, expected = actual.cpu(), expected.cpu()
    if ENGINE == "cpu":
        return torch.equal(actual, expected)
    torch.testing.assert_close(actual, expected.to(actual.dtype))
    return True
