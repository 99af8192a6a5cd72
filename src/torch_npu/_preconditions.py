"""What must hold before the extension is loaded, since loading it registers kernels."""

import torch

from torch_npu._build_info import TORCH_RELEASE

# PyTorch's releases share no C++ ABI.
if torch.__version__.partition("+")[0] != TORCH_RELEASE:
    raise ImportError(
        f"this torch_npu was built against PyTorch {TORCH_RELEASE}, but PyTorch {torch.__version__} is installed. "
        f"Install torch=={TORCH_RELEASE}, or rebuild torch_npu with `pip install --no-build-isolation`."
    )

if (_backend := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"Two accelerators cannot be used at the same time in PyTorch: npu and {_backend}")
