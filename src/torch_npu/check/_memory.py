"""The memory profile of csrc/check/memory_profile.h, by source line. These fields are the keys of the JSON report."""

import dataclasses
from collections import Counter
from typing import Any

from torch_npu import _C

# As many as a reader can tell apart by colour.
TIMELINE_ORIGINS = 8


@dataclasses.dataclass(frozen=True)
class Origin:
    """The user's line, and the innermost line of a library that it called."""

    file: str
    line: int
    backward: bool
    library_file: str | None = None
    library_line: int | None = None


@dataclasses.dataclass(frozen=True)
class Allocations:
    """The blocks of one origin that were live at some moment."""

    origin: Origin
    bytes: int
    count: int


@dataclasses.dataclass(frozen=True)
class Sample:
    allocation: int  # how many the device had made
    bytes: int
    bytes_by_origin: list[int]


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The highest moment of each stretch of allocations, with the bytes of the origins that ever held most."""

    allocations: int
    allocations_per_sample: int
    origins: list[Origin]
    samples: list[Sample]


@dataclasses.dataclass(frozen=True)
class OutOfMemory:
    """The last of `count` requests that were refused."""

    origin: Origin
    requested_bytes: int
    allocated_bytes: int
    available_bytes: int
    memory_fraction: float
    allocation: int
    count: int
    caught: bool
    allocations: list[Allocations]

    @property
    def chip_had_room(self) -> bool:
        return self.requested_bytes <= self.available_bytes


@dataclasses.dataclass(frozen=True)
class Memory:
    """What one process had allocated on a device."""

    device: int
    chip: str
    peak_bytes: int
    capacity_bytes: int
    allocations: list[Allocations]  # at the peak
    out_of_memory: OutOfMemory | None
    timeline: Timeline

    @property
    def severity(self) -> tuple[bool, bool, bool, int]:
        """The greatest decides a report's verdict."""
        if (failure := self.out_of_memory) is None:
            return False, False, False, self.peak_bytes
        return True, not failure.chip_had_room, not failure.caught, self.peak_bytes


def _allocations(origins: list[Origin], moment: dict[str, Any]) -> list[Allocations]:
    """The largest first. The profile tells the calls of one line apart, and a report does not."""
    sizes: Counter[Origin] = Counter()
    counts: Counter[Origin] = Counter()
    for number, size, count in moment["holdings"]:
        sizes[origins[number]] += size
        counts[origins[number]] += count
    return [Allocations(origin, size, counts[origin]) for origin, size in sizes.most_common()]


def _timeline(origins: list[Origin], profile: dict[str, Any]) -> Timeline:
    moments = profile["timeline"]
    held = [{each.origin: each.bytes for each in _allocations(origins, moment)} for moment in moments]
    highest: Counter[Origin] = Counter()
    summed: Counter[Origin] = Counter()
    for sizes in held:
        for origin, size in sizes.items():
            highest[origin] = max(highest[origin], size)
            summed[origin] += size
    # The steadiest come first, so that a stack has weights at the bottom and temporaries on top.
    largest = [origin for origin, _ in highest.most_common(TIMELINE_ORIGINS)]
    largest.sort(key=lambda origin: highest[origin] / summed[origin])
    samples = [
        Sample(moment["allocation"], moment["bytes"], [sizes.get(origin, 0) for origin in largest])
        for moment, sizes in zip(moments, held, strict=True)
    ]
    return Timeline(profile["allocations"], profile["stretch"], largest, samples)


def _out_of_memory(origins: list[Origin], shortage: dict[str, Any], caught: bool) -> OutOfMemory:
    return OutOfMemory(
        origin=origins[shortage["origin"]],
        requested_bytes=shortage["requested_bytes"],
        allocated_bytes=shortage["moment"]["bytes"],
        available_bytes=shortage["available_bytes"],
        memory_fraction=shortage["fraction"],
        allocation=shortage["moment"]["allocation"],
        count=shortage["count"],
        caught=caught,
        allocations=_allocations(origins, shortage["moment"]),
    )


def of_this_process(uncaught: str) -> list[Memory]:
    """Each device that it has asked for memory. `uncaught` is the text of the out-of-memory errors that got away."""
    chip = _C._chip()
    used = []
    for index in range(_C._npu_getDeviceCount()):
        profile = _C._memory_profile(index)
        if not (origins := [Origin(**fields) for fields in profile["origins"]]):
            continue
        shortage = profile.get("shortage")
        used += [
            Memory(
                device=index,
                chip=chip.name,
                peak_bytes=_C._highest_allocated(index),
                capacity_bytes=chip.memory_bytes,
                allocations=_allocations(origins, profile["peak"]),
                out_of_memory=shortage and _out_of_memory(origins, shortage, f"(NPU {index};" not in uncaught),
                timeline=_timeline(origins, profile),
            )
        ]
    return used
