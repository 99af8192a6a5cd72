"""The entry point through which `import torch` loads torch_npu.

It lives outside the package because importing the package registers the device, which cannot be undone.
"""

import os
import sys
import warnings


def autoload() -> None:
    if "torch_npu" in sys.modules:
        return  # `import torch_npu` came first and is importing torch now

    import torch

    # PyTorch has one accelerator a process. Beside a GPU, programs that never mention npu keep CUDA.
    if not os.environ.get("TORCH_NPU_ENGINE", "").strip() and torch.cuda.device_count() > 0:
        return
    try:
        import torch_npu  # noqa: F401
    except ImportError as error:
        # Raising would break `import torch` for every program in the environment.
        warnings.warn(f"torch_npu was not loaded: {error}", stacklevel=2)
