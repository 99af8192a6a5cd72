"""Point PyTorch's device-generic tests at the npu.

``torch.testing._internal`` takes seconds to import and freezes the ``torch.backends`` flags, and most programs never
use it. Its modules are therefore patched when somebody else imports them.
"""

import importlib
import os
import sys
from types import ModuleType

from torch_npu._after_import import after_import

_UTILS = "torch.testing._internal.common_utils"
_CUDA = "torch.testing._internal.common_cuda"
_DEVICE_TYPE = "torch.testing._internal.common_device_type"


def _after_utils(module: ModuleType) -> None:
    if _CUDA not in sys.modules:
        importlib.import_module(_CUDA)


def _after_cuda(module: ModuleType) -> None:
    # Not any sooner: common_cuda copies the flag from common_utils, and calls into CUDA if it is set.
    utils = vars(sys.modules[_UTILS])
    utils["TEST_CUDA"] = utils["TEST_PRIVATEUSE1"]


def _after_device_type(module: ModuleType) -> None:
    vars(module)["onlyCUDA"] = module.onlyPRIVATEUSE1


def redirect_to_npu() -> None:
    os.environ.setdefault("PYTORCH_TESTING_DEVICE_FOR_CUSTOM", "privateuse1")
    # PyTorch rejects a device that is both selected and excluded, so an explicit selection wins.
    if not os.environ.get("PYTORCH_TESTING_DEVICE_ONLY_FOR"):
        os.environ.setdefault("PYTORCH_TESTING_DEVICE_EXCEPT_FOR", "cuda,cpu")
    after_import({_UTILS: _after_utils, _CUDA: _after_cuda, _DEVICE_TYPE: _after_device_type})
