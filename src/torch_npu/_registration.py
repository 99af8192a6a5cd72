"""Makes `npu` a PyTorch device."""

from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import generate_methods_for_privateuse1_backend, rename_privateuse1_backend

from torch_npu import _C


def register(device_module: ModuleType) -> None:
    rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    _C._register()
    generate_methods_for_privateuse1_backend(for_storage=True)
    # Lazy modules' parameters refuse every method but those listed, such as .cuda().
    uninitialized: Any = torch.nn.parameter.UninitializedParameter
    uninitialized._allowed_methods.append(vars(torch.Tensor)["npu"])


def ascend_operators() -> dict[str, Any]:
    """Every `torch.ops.npu` operator by name. Upstream has each as an attribute of the package too."""
    qualified = (operator["name"].partition(".")[0].partition("::") for operator in _C._operators())
    return {name: getattr(torch.ops.npu, name) for space, _, name in sorted(qualified) if space == "npu"}
