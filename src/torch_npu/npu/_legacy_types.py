"""The typed tensors and storages of early PyTorch, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch
from torch.storage import _LegacyStorage

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class _TensorType(type):
    """Calling such a type makes a plain tensor, and its instances are the dense npu tensors of its dtype."""

    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = False
    is_sparse = False

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="npu").new(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == f"torch.npu.{cls.__name__}"

    # Tensor.type(cls) reads the name that the type was made with, which therefore has to be the dotted one.
    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__


def _tensor_type(prefix: str, dtype: torch.dtype) -> type:
    name = f"{prefix}Tensor"
    return _TensorType(f"torch.npu.{name}", (), {"__module__": "torch.npu", "__qualname__": name, "dtype": dtype})


def _storage_type(prefix: str, dtype: torch.dtype) -> type:
    # PyTorch takes the device from the last part of the module's name.
    members = {"__module__": "torch_npu.npu", "dtype": dtype, "_dtype": dtype}
    metaclass: type = type(_LegacyStorage)
    return metaclass(f"{prefix}Storage", (_LegacyStorage,), members)  # type: ignore[no-any-return]


TENSOR_TYPES = [_tensor_type(prefix, dtype) for prefix, dtype in _DTYPES.items()]
STORAGE_TYPES = [_storage_type(prefix, dtype) for prefix, dtype in _DTYPES.items()]
