"""What `torch.npu.npurt()` offers of CANN's runtime: raw streams, for `ExternalStream`. Calls return 0 on success."""

import ctypes

from torch_npu.npu.streams import ExternalStream, Stream


def npuStreamCreate(address: int) -> int:
    """Writes the handle of a stream of the current device to the `ctypes.c_void_p` at `address`."""
    if address <= 0:
        raise ValueError(f"npuStreamCreate: expected the address of a pointer, but got {address}")
    ctypes.c_void_p.from_address(address).value = Stream().npu_stream
    return 0


def npuStreamDestroy(handle: int) -> int:
    """Checks the handle. The stream itself stays in its pool."""
    ExternalStream(handle)
    return 0
