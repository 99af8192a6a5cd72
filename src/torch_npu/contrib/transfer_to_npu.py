"""Importing this module makes a program written for CUDA run on npu. It patches PyTorch for the life of the process.

`torch.cuda` answers for the npu, and "cuda" means "npu" wherever a function takes a device. `torch.device` itself is
not patched, so a tensor's `device.type` is still "npu".
"""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed
import torch.utils.cpp_extension
from torch.utils._device import DeviceContext, _device_constructors

from torch_npu import npu, profiler
from torch_npu._after_import import after_import
from torch_npu._registration import apply_patches

__all__: list[str] = []

# What takes a device, or a distributed backend.
_TRANSLATED: dict[Any, str] = {
    torch: """
        arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_quantized
        empty_strided eye from_file full full_like hamming_window hann_window kaiser_window linspace logspace normal
        ones ones_like rand rand_like randint randint_like randn randn_like randperm range scalar_tensor tensor
        tril_indices triu_indices zeros zeros_like sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor
        sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor get_device_module set_default_device
        get_autocast_dtype is_autocast_enabled set_autocast_dtype set_autocast_enabled""",
    torch.Tensor: "new_empty new_empty_strided new_full new_ones new_tensor new_zeros pin_memory to type",
    torch.UntypedStorage: "__new__ to",
    torch.amp: "custom_bwd custom_fwd",
    torch.amp.GradScaler: "__init__",
    torch.autocast: "__init__",
    torch.autograd.profiler_util.Kernel: "__new__",
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    torch.nn.Module: "to to_empty",
    torch.random: "fork_rng",
    torch.utils.cpp_extension: "include_paths",
    DeviceContext: "__init__",
    npu.Stream: "__new__",
    npu.device: "__init__",
}
if torch.distributed.is_available():
    _TRANSLATED |= {
        torch.distributed: "init_process_group new_group",
        torch.distributed.ProcessGroup: "_get_backend",
        torch.distributed.device_mesh: "init_device_mesh",
        torch.distributed.device_mesh.DeviceMesh: "__init__",
        torch.nn.parallel.DistributedDataParallel: "__init__",
    }

# These have code of their own for npu, which they reach only if they find no GPU.
_NPU_AWARE_PACKAGES = ("accelerate", "peft", "torch", "transformers", "trl")

# Dynamo calls is_available from these on behalf of the code that it compiles.
_CONSTANT_FOLDERS = ("torch._dynamo.variables.functions", "torch._dynamo.variables.torch")

# A whole string must match, so that a path such as "cuda/model.pt" is left alone.
_CUDA_NAME = re.compile(r"cuda(:\d+)?|torch\.cuda\.\w+Tensor|nccl|[a-z]+:[a-z]+(,[a-z]+:[a-z]+)*")


def _translate(value: Any) -> Any:
    if isinstance(value, str) and _CUDA_NAME.fullmatch(value):
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_ids"):
            kwargs["device_ids"] = [_translate(device) for device in kwargs["device_ids"]]
        return function(*map(_translate, args), **{name: _translate(value) for name, value in kwargs.items()})

    return call


def _install(owner: Any, name: str, function: Callable[..., Any]) -> None:
    translating = _translating(function)
    if inspect.ismodule(owner):  # where pickle will look for it
        translating.__module__, translating.__qualname__ = owner.__name__, name
    setattr(owner, name, translating)


def _translating_later(*paths: str) -> Callable[[ModuleType], None]:
    """A patch for a module that is slow to import."""

    def patch(module: ModuleType) -> None:
        for path in paths:
            *outer, name = path.split(".")
            owner = functools.reduce(getattr, outer, module)
            _install(owner, name, getattr(owner, name))

    return patch


def _translating_class(base: Any) -> type:
    """A stand-in for a built-in class, which cannot be patched. Instances of the original count as its own."""

    class Meta(type(base)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(base if cls is stand_in else cls, other)

    stand_in: type = Meta(base.__name__, (base,), {"__new__": _translating(base.__new__), "__module__": "torch"})
    return stand_in


def _is_available() -> bool:
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if caller in _CONSTANT_FOLDERS:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        caller = tracer.output.current_tx.f_globals.get("__name__", "")
    return caller.partition(".")[0] not in _NPU_AWARE_PACKAGES and npu.is_available()


def _copy_names(source: ModuleType, target: ModuleType, *private: str) -> None:
    for name in (*source.__all__, *(name for name in private if hasattr(source, name))):
        value = getattr(source, name)
        if inspect.isfunction(value):
            _install(target, name, value)
        elif not inspect.ismodule(value):
            setattr(target, name, value)


def _patch_device_module() -> None:
    cuda: Any = torch.cuda
    _copy_names(npu, cuda, "_sleep")
    _copy_names(npu.memory, cuda.memory, "_dump_snapshot", "_record_memory_history", "_snapshot")
    _copy_names(npu.random, cuda.random)
    _copy_names(npu.amp, cuda.amp)
    for name in ("autocast_mode", "common", "grad_scaler"):
        sys.modules[f"torch.cuda.amp.{name}"] = vars(cuda.amp)[name] = getattr(npu.amp, name)
    cuda.is_available = _is_available
    vars(_is_available)["_dynamo_marked_constant"] = True  # assume_constant_result, without importing Dynamo
    cuda.CUDAGraph = npu.NPUGraph
    vars(torch._C)["_host_emptyCache"] = npu.host_empty_cache
    cuda.DoubleTensor = cuda.FloatTensor  # as upstream has it
    # Reading the generators fixes the device count, so it waits until they are asked for.
    del cuda.default_generators
    cuda.__getattr__ = npu.__getattr__


def _patch_methods() -> None:
    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, torch.nn.Module):
        patched: Any = owner
        patched.cuda = _translating(patched.npu)
        if hasattr(owner, "is_cuda"):
            patched.is_cuda = patched.is_npu
    # Lazy modules' parameters know the methods that they allow by identity.
    uninitialized: Any = torch.nn.parameter.UninitializedParameter
    uninitialized._allowed_methods += [torch.Tensor.to, torch.Tensor.cuda]


def _patch_loading() -> None:
    load = torch.load

    @functools.wraps(load)
    def load_on_npu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, dict):  # the file may come from either device
            map_location = {_translate(saved): target for saved, target in map_location.items()} | map_location
        return load(f, _translate(map_location), *args, **kwargs)

    def restore(storage: Any, location: str) -> Any:
        target = _translate(location)
        return None if target == location else torch.serialization.default_restore_location(storage, target)

    vars(torch)["load"] = vars(torch.serialization)["load"] = load_on_npu
    torch.serialization.register_package(19, lambda storage: None, restore)  # just ahead of CUDA's


def _patch_profiler() -> None:
    names = "profile", "schedule", "tensorboard_trace_handler"
    apply_patches([(f"profiler.{name}", getattr(profiler, name)) for name in names])
    apply_patches([("profiler.ProfilerActivity.CUDA", profiler.ProfilerActivity.NPU)])


def _patch_distributed() -> None:
    dist: Any = torch.distributed
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = dist.ProcessGroupHCCL
    dist.is_nccl_available = dist.is_hccl_available
    dist.distributed_c10d.is_nccl_available = lambda: False  # or PyTorch would call NCCL's own methods on that class
    after_import(
        {
            "torch.distributed.fsdp.fully_sharded_data_parallel": _translating_later(
                "FullyShardedDataParallel.__init__"
            ),
            "torch.distributed.pipelining.stage": _translating_later("PipelineStage.__init__", "build_stage"),
        }
    )


def _patch() -> None:
    _device_constructors()  # cached now, since `with torch.device(...)` must recognise the original functions
    for owner, names in _TRANSLATED.items():
        for name in names.split():
            _install(owner, name, getattr(owner, name))
    _patch_device_module()
    _patch_methods()
    _patch_loading()
    _patch_profiler()
    if torch.distributed.is_available():
        _patch_distributed()
    vars(torch).update(
        Event=_translating_class(torch.Event),
        Generator=_translating_class(torch.Generator),
        get_autocast_gpu_dtype=npu.get_autocast_dtype,
    )
    # TorchScript would resolve "cuda" and .cuda() in C++, past these patches.
    vars(torch.jit).update(script=lambda obj, *args, **kwargs: obj, script_method=lambda fn: fn)
    warnings.warn(
        "transfer_to_npu: CUDA calls now run on npu, and torch.jit.script is disabled", RuntimeWarning, stacklevel=1
    )


_patch()
