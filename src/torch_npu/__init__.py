"""A portable `npu` device for PyTorch: an independent implementation of the interface of Huawei's torch_npu."""

from typing import TYPE_CHECKING, Any

from torch_npu import _preconditions  # noqa: F401

# isort: split

from torch_npu import _C, _registration, npu, utils  # noqa: F401
from torch_npu._build_info import VERSION as __version__  # noqa: F401
from torch_npu._formats import Format, get_npu_format

_registration.register(npu)

__all__ = ["Format", "get_npu_format", "npu", "utils"]

for _name, _operator in _registration.ascend_operators().items():
    if _name not in __all__:
        globals()[_name] = _operator
        if not _name.startswith("_"):
            __all__ += [_name]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
