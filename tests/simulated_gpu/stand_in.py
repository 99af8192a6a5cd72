"""Registers Python functions as the simulated GPU's kernels."""

import warnings

import torch

LIBRARY = torch.library.Library("aten", "IMPL")


def stand_in(*names):
    def register(function):
        def kernel(*args, **keywords):
            # To a profiler it is one call, as the real kernel is.
            torch.autograd._enable_record_function(False)
            try:
                return function(*args, **keywords)
            finally:
                torch.autograd._enable_record_function(True)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some replace the CPU's kernel
            for name in names:
                LIBRARY.impl(name, kernel, "CUDA", allow_override=True)
        return function

    return register


def wide(tensor):
    return tensor.cpu().double()


def device_like(like, values, dtype=None):
    """Contiguous, on the GPU of `like`, and of its dtype unless one is given."""
    return like.new_empty(values.shape, dtype=dtype).copy_(values)


def is_aligned(tensor):
    """Whether each row is dense and begins at a multiple of 16 bytes."""
    starts = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    return tensor.stride(-1) == 1 and all(start % 16 == 0 for start in starts)
