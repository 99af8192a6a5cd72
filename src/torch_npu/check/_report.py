"""What `python -m torch_npu check` concludes from a run, and its report as text and as JSON."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from torch_npu.check._findings import Finding, as_lines, split
from torch_npu.check._memory import Allocations, Memory, Origin, OutOfMemory, summed
from torch_npu.check._text import counted, place, printable, quoted, size

NO_VALUES = "No values were computed, so no loss, token or other value that the program printed or saved is a result."
NOT_COUNTED = "CANN's own workspace, HCCL's buffers and fragmentation are not counted, and need room on a chip too."
_ROWS = 10


@dataclasses.dataclass(frozen=True)
class Verdict:
    fits: bool | None  # None if the run does not tell
    headline: str
    details: list[str]


@dataclasses.dataclass(frozen=True)
class Report:
    program: list[str]
    chip: str
    dry_run: bool
    world_size: int | None
    rank: int | None
    exit_status: int
    is_complete: bool
    findings: list[Finding]  # with the assumptions
    memory: list[Memory]

    @property
    def title(self) -> str:
        rank = f", as rank {self.rank} of {self.world_size}" if self.world_size else ""
        return f"torch_npu check, for {self.chip}{rank}"

    @property
    def fullest(self) -> Memory | None:
        return max(self.memory, key=lambda used: used.severity, default=None)

    @property
    def ending(self) -> str | None:
        if self.exit_status == 0:
            return None
        return f"The program ended with status {self.exit_status}, so what it did not reach is unchecked."

    @property
    def verdict(self) -> Verdict:
        if (used := self.fullest) is None:
            return Verdict(None, "No device memory was seen in use", [])
        if used.out_of_memory is not None:
            return self._verdict_on_failure(used, used.out_of_memory)
        spare = f"{size(used.capacity_bytes - used.peak_bytes)} to spare on npu:{used.device}"
        if not self.is_complete:
            return Verdict(None, "No verdict", ["A process was cut short, and is only recorded to its last finding."])
        if self.exit_status != 0:
            return Verdict(None, "No verdict", [f"The program failed, with {spare} until then."])
        return Verdict(True, f"Fits, with {spare}", self._caveats)

    @property
    def _caveats(self) -> list[str]:
        if any(found.rule == "assumed-shape" for found in self.findings):
            return ["Some shapes were assumed, so a real run may need another amount."]
        return []

    def _verdict_on_failure(self, used: Memory, failure: OutOfMemory) -> Verdict:
        details = [
            f"{describe(failure.origin)} asked for {size(failure.requested_bytes)}, "
            f"with {size(failure.allocated_bytes)} allocated and {size(failure.available_bytes)} free."
        ]
        if failure.memory_fraction < 1:
            details += [f"The memory fraction allowed {size(round(failure.memory_fraction * used.capacity_bytes))}."]
        if failure.count > 1:
            details += [f"That was the last of {failure.count} requests that failed."]
        if not failure.caught:
            details += ["The program did not catch the error."]
        elif self.is_complete:
            details += ["The program caught the error" + (", but failed." if self.exit_status else " and went on.")]
        if failure.chip_had_room:
            advice = "" if self.dry_run else " --dry-run needs none of that memory."
            details += [f"The chip had room, but the machine that stood in for it did not.{advice}"]
            return Verdict(None, "No verdict: this machine ran out of memory", details)
        return Verdict(False, f"Out of memory on npu:{used.device}", details + self._caveats)


def describe(origin: Origin) -> str:
    notes = ["backward"] if origin.backward else []
    if origin.library_file is not None:
        notes += [f"in {os.path.basename(place(*origin.innermost))}"]
    return place(origin.file, origin.line) + (f" ({', '.join(notes)})" if notes else "")


def peak_of(used: Memory) -> str:
    return f"{size(used.peak_bytes)} of {size(used.capacity_bytes)} ({used.peak_bytes / used.capacity_bytes:.1%})"


@dataclasses.dataclass(frozen=True)
class Table:
    """The largest allocations at the moment that matters most: a failure that was not caught, or else the peak."""

    moment: str
    rows: list[Allocations]  # each of a user's line
    parts: list[Allocations]  # of those, by library line
    rest: list[Allocations]
    total_bytes: int

    @classmethod
    def of(cls, used: Memory, most: int) -> "Table":
        moment, live = "at the peak", used.allocations
        if used.out_of_memory is not None and not used.out_of_memory.caught:
            moment, live = "when memory ran out", used.out_of_memory.allocations
        total = sum(each.bytes for each in live)
        lines = summed((each.origin.own, each.bytes, each.count) for each in live)
        parts = [each for each in live if each.origin.library_file is not None and each.bytes >= total / 100]
        rows = [each for each in lines[:most] if each.bytes >= total / 1000]
        return cls(moment, rows, parts[:most], lines[len(rows) :], total)

    def parts_of(self, row: Allocations) -> list[Allocations]:
        return [each for each in self.parts if each.origin.own == row.origin]

    def figures(self, *rows: Allocations) -> tuple[str, str, str]:
        """Their size, share and number of blocks."""
        held = sum(each.bytes for each in rows)
        return size(held), f"{held / self.total_bytes:.1%}", str(sum(each.count for each in rows))


def _table_lines(used: Memory) -> Iterator[str]:
    table = Table.of(used, _ROWS)
    if not table.total_bytes:
        return
    row = "{:>12} {:>6} {:>7}  {}".format
    yield f"Largest live allocations on npu:{used.device} {table.moment}:"
    yield row("size", "share", "blocks", "line")
    for each in table.rows:
        origin = each.origin
        yield row(*table.figures(each), ("(backward) " if origin.backward else "") + quoted(origin.file, origin.line))
        for part in table.parts_of(each):
            yield row(*table.figures(part), f"  of that, {quoted(*part.origin.innermost)}")
    if table.rest:
        yield row(*table.figures(*table.rest), counted(len(table.rest), "other line"))
    yield ""


def as_text(report: Report) -> str:
    verdict = report.verdict
    lines = ["", report.title, *([f"Dry run. {NO_VALUES}"] if report.dry_run else []), ""]
    lines += [f"Peak memory on npu:{used.device}: {peak_of(used)}" for used in report.memory]
    lines += [f"{verdict.headline}.", *(f"  {detail}" for detail in verdict.details)]
    lines += [NOT_COUNTED, "", *_table_lines(report.fullest)] if report.fullest else [""]
    lines += as_lines(report.findings)
    lines += [report.ending] if report.ending else []
    return "\n".join(map(printable, lines))


def as_json(report: Report) -> dict[str, Any]:
    found, assumed = split(report.findings)
    return {
        "chip": report.chip,
        "exit_status": report.exit_status,
        "dry_run": report.dry_run,
        "world_size": report.world_size,
        "rank": report.rank,
        "fits": report.verdict.fits,
        "findings": [dataclasses.asdict(each) for each in found],
        "assumptions": [dataclasses.asdict(each) for each in assumed],
        "memory": [dataclasses.asdict(each) for each in report.memory],
    }
