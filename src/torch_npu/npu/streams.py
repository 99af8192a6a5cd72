"""Streams and events. Work runs at once and in program order, whichever stream it is on."""

import time
from typing import Any

import torch

from torch_npu.npu._state import _lazy_init
from torch_npu.npu.utils import _Device, _existing_index

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]


class Stream(torch.Stream):
    """A stream of an npu device. The priority is a hint for the chip, and does nothing."""

    def __new__(cls, device: _Device = None, priority: int = 0, **identity: int) -> "Stream":
        _lazy_init()
        arguments: dict[str, Any] = identity or {"device": f"npu:{_existing_index(device)}", "priority": priority}
        return super().__new__(cls, **arguments)


class Event(torch.Event):
    """A point in a stream's work. With `enable_timing`, `elapsed_time` gives the host's milliseconds."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> "Event":
        if interprocess:
            raise NotImplementedError("torch.npu.Event: interprocess events are not implemented")
        _lazy_init()
        return super().__new__(cls, "npu", enable_timing=enable_timing, blocking=blocking)

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to `end_event`."""
        # torch.Event refuses a subclass as the end, so both are measured against a plain event.
        now = torch.Event(self.device, enable_timing=True)
        now.record(default_stream(self.device))
        return torch.Event.elapsed_time(self, now) - torch.Event.elapsed_time(end_event, now)


def _stream_with_id(current: torch.Stream, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=current.device_index, device_type=current.device_type)


def current_stream(device: _Device = None) -> Stream:
    current = torch.accelerator.current_stream(_existing_index(device))
    return _stream_with_id(current, current.stream_id)


def default_stream(device: _Device = None) -> Stream:
    return _stream_with_id(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    """Makes the stream, and its device, current. None does nothing."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which the stream, and its device, are current. None does nothing."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            outer = current_stream(self.stream.device), current_stream()
            set_stream(self.stream)
            self._outer.append(outer)

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            for previous in self._outer.pop():  # the second also restores the device
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def is_current_stream_capturing() -> bool:
    """No stream is, since graphs are not implemented."""
    return False


def _erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Undoes `Tensor.record_stream`, which holds no memory back here."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(stream, Stream):
        got = f"{type(tensor).__name__} and {type(stream).__name__}"
        raise TypeError(f"erase_stream: expected a Tensor and a torch.npu.Stream, but got {got}")


def _sleep(cycles: int) -> None:
    """Occupies the stream, and so the caller, for `cycles` at a nominal 1 GHz."""
    time.sleep(cycles / 1e9)
