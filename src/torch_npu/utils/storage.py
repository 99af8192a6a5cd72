"""Storages in checkpoints and copies, where PyTorch would move a private format's blocks as plain bytes."""

import functools
from collections import OrderedDict
from typing import Any, NoReturn

import torch

from torch_npu import _C

__all__: list[str] = []


def _rebuild_npu_tensor(
    storage: torch.TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: OrderedDict[int, Any],
    npu_storage_info: int,
) -> torch.Tensor:
    """Checkpoints from before torch_npu 2.1 call this with a host copy of the data, and a format id or a bool."""
    untyped = storage._untyped_storage
    tensor: torch.Tensor = torch._utils._rebuild_tensor(storage, storage_offset, size, stride)
    # PyTorch has already applied any map_location. The non-zip format fills its storages only at the very end.
    mapped = torch.serialization._serialization_tls.map_location is not None
    if not mapped and tensor.is_cpu and not hasattr(untyped, "_torch_load_uninitialized"):
        tensor, mapped = tensor.to("npu"), True
    if mapped and tensor.device.type == "npu" and not isinstance(npu_storage_info, bool):
        tensor = torch.ops.npu.npu_format_cast(tensor, npu_storage_info)
    tensor.requires_grad = requires_grad
    tensor._backward_hooks = backward_hooks
    return tensor


def _clone(self: torch.UntypedStorage) -> torch.UntypedStorage:
    return _C._clone_storage(self)


def _write_file(self: torch.UntypedStorage, *args: Any) -> None:
    self.cpu()._write_file(*args)


def _set_from_file(self: torch.UntypedStorage, *args: Any) -> torch.UntypedStorage:
    self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*args))
    return self


def _refuse_sharing(self: torch.UntypedStorage) -> NoReturn:
    raise NotImplementedError("sharing npu memory between processes is not implemented; send tensor.cpu() instead")


def _replace_on_npu(name: str, ours: Any) -> None:
    stock = getattr(torch.UntypedStorage, name)

    @functools.wraps(stock)
    def method(self: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (ours if self.device.type == "npu" else stock)(self, *args, **kwargs)

    setattr(torch.UntypedStorage, name, method)


def _register() -> None:
    _replace_on_npu("clone", _clone)  # copy.deepcopy
    _replace_on_npu("_write_file", _write_file)  # pickle, and torch.save's non-zip format
    _replace_on_npu("_set_from_file", _set_from_file)
    _replace_on_npu("_share_fd_cpu_", _refuse_sharing)  # multiprocessing
    _replace_on_npu("_share_filename_cpu_", _refuse_sharing)
    torch.serialization.add_safe_globals([_rebuild_npu_tensor])
