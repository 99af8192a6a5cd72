"""The copies between devices behind `nn.DataParallel` and `torch.nn.parallel.comm`, which PyTorch has only for CUDA.

They use the current streams, so the streams that they are given, and the size of a coalesced buffer, do not matter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def _npu(index: int) -> torch.device:
    return torch.device("npu", index)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_npu(index)) for index in devices]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    return [[tensor.to(_npu(index)) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], chunk_sizes: Sequence[int] | None, dim: int, streams: object
) -> list[Tensor]:
    if chunk_sizes is not None and len(chunk_sizes) != len(devices):
        raise RuntimeError(f"scatter: expected a chunk size for each of {len(devices)} devices, but got {chunk_sizes}")
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(list(chunk_sizes), dim)
    # A short batch leaves the last devices without a chunk.
    return [chunk.to(_npu(index)) for chunk, index in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    device = torch.device("cpu") if destination == -1 else _npu(destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _copy_each(operation: str, sources: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Tensor]:
    for source, out in zip(sources, outs, strict=True):
        if out.shape != source.shape:
            raise RuntimeError(f"{operation}: expected an output of shape {source.shape}, but got {out.shape}")
    return [out.copy_(source) for source, out in zip(sources, outs, strict=True)]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return _copy_each("broadcast", [tensor] * len(out), out)


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: object) -> list[Tensor]:
    return _copy_each("scatter", tensor.split([each.size(dim) for each in out], dim), out)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    _copy_each("gather", tensors, out.split([each.size(dim) for each in tensors], dim))
    return out


def register() -> None:
    # These name devices by number alone, and beside a GPU PyTorch means CUDA's.
    if torch.cuda.device_count() == 0:
        for function in (
            _broadcast,
            _broadcast_coalesced,
            _broadcast_out,
            _gather,
            _gather_out,
            _scatter,
            _scatter_out,
        ):
            setattr(torch._C, function.__name__, function)
