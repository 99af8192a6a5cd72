"""The memory profile of csrc/check/memory_profile.h, by source line. These fields are the keys of the JSON report."""

import dataclasses
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch_npu import _C

# As many as a reader can tell apart by colour.
_BANDS = 8
# Of the peak. A band that is never thicker would not be seen.
_THINNEST = 0.01


@dataclasses.dataclass(frozen=True)
class Origin:
    """The user's line, and the innermost line of a library that it called."""

    file: str
    line: int
    backward: bool
    library_file: str | None = None
    library_line: int | None = None

    @property
    def own(self) -> "Origin":
        """The user's line alone."""
        return Origin(self.file, self.line, self.backward)

    @property
    def innermost(self) -> tuple[str, int]:
        return (self.file, self.line) if self.library_file is None else (self.library_file, self.library_line or 0)

    def within(self, bands: Container["Origin"]) -> "Origin":
        """The band of a timeline that it counts in, if that is among them."""
        return self if self in bands else self.own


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
    """The highest moment of each stretch of allocations, with the bytes of the origins that ever held most.

    An origin with no library line stands for all of the user's line that no other origin here does.
    """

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


def summed(holdings: Iterable[tuple[Origin, int, int]]) -> list[Allocations]:
    """Bytes and counts by origin, the largest first."""
    sizes: Counter[Origin] = Counter()
    counts: Counter[Origin] = Counter()
    for origin, size, count in holdings:
        sizes[origin] += size
        counts[origin] += count
    return [Allocations(origin, size, counts[origin]) for origin, size in sizes.most_common()]


def _allocations(origins: list[Origin], moment: dict[str, Any]) -> list[Allocations]:
    """The profile tells the calls of one line apart, and a report does not."""
    return summed((origins[number], size, count) for number, size, count in moment["holdings"])


def _series(origins: list[Origin], moments: Sequence[dict[str, Any]]) -> dict[Origin, list[int]]:
    """Each origin's bytes at each moment, the highest first."""
    series = {origin: [0] * len(moments) for origin in origins}
    by_number = [series[origin] for origin in origins]
    for position, moment in enumerate(moments):
        for number, size, _ in moment["holdings"]:
            by_number[number][position] += size
    return dict(sorted(series.items(), key=lambda each: -max(each[1], default=0)))


def _timeline(origins: list[Origin], profile: dict[str, Any]) -> Timeline:
    moments = profile["timeline"]

    def largest(of: list[Origin]) -> list[Origin]:
        least = _THINNEST * profile["peak"]["bytes"]
        return [origin for origin, sizes in _series(of, moments).items() if max(sizes, default=0) > least]

    # The user's lines come first. Bands to spare go to libraries' lines, since `trainer.train()` may hold everything.
    inner = [origin for origin in largest(origins) if origin.library_file is not None]
    chosen = (largest([origin.own for origin in origins]) + inner)[:_BANDS]
    series = _series([origin.within(chosen) for origin in origins], moments)
    # The steadiest come first, so that a stack has weights at the bottom and temporaries on top.
    bands = [origin for origin in chosen if any(series.get(origin, []))]
    bands.sort(key=lambda origin: max(series[origin]) / sum(series[origin]))
    samples = [
        Sample(moment["allocation"], moment["bytes"], [series[origin][position] for origin in bands])
        for position, moment in enumerate(moments)
    ]
    return Timeline(profile["allocations"], profile["stretch"], bands, samples)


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
