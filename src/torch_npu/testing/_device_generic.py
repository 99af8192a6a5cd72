"""Point PyTorch's device-generic tests at the npu.

``torch.testing._internal`` takes seconds to import and freezes the ``torch.backends`` flags, and most programs never
use it. Its modules are therefore patched when somebody else imports them.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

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


_PATCHES = {_UTILS: _after_utils, _CUDA: _after_cuda, _DEVICE_TYPE: _after_device_type}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _PATCHES else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


def redirect_to_npu() -> None:
    os.environ.setdefault("PYTORCH_TESTING_DEVICE_FOR_CUSTOM", "privateuse1")
    # PyTorch rejects a device that is both selected and excluded, so an explicit selection wins.
    if not os.environ.get("PYTORCH_TESTING_DEVICE_ONLY_FOR"):
        os.environ.setdefault("PYTORCH_TESTING_DEVICE_EXCEPT_FOR", "cuda,cpu")
    already_imported = _PATCHES.keys() & sys.modules.keys()
    sys.meta_path.insert(0, _PatchingFinder())
    for name in already_imported:
        _PATCHES[name](sys.modules[name])
