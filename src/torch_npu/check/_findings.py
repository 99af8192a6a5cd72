"""What the checker has found, and how it is shown to a person."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torch_npu import _C
from torch_npu.check._text import counted, printable, quoted

ASSUMED = "assumed"
KINDS = ("refused", "race", "slow", "differs", ASSUMED)
ABOUT_ASSUMPTIONS = (
    "These lines needed values that were never computed. With real ones, the program may go another way."
)


class CheckWarning(UserWarning):
    """A finding that did not raise."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """All calls of one operator from one line that broke one rule. The message describes the first."""

    kind: str
    rule: str
    operator: str
    argument: str
    file: str
    line: int
    message: str
    remedy: str
    source: str
    count: int
    # The earlier access in a race.
    other_file: str | None = None
    other_line: int | None = None

    @property
    def is_error(self) -> bool:
        """Whether a program with this finding would fail on the chip."""
        return self.kind in ("refused", "race")


def findings() -> list[Finding]:
    """Those since the process started or `clear` was called, in the order of their first calls."""
    return [Finding(**fields) for fields in _C._findings()]


def merged(many: Iterable[Finding]) -> list[Finding]:
    """The findings of several processes or tests, with their counts summed, by file and line."""
    by_key: dict[tuple[str, int, str, str], Finding] = {}
    for found in many:
        key = (found.file, found.line, found.rule, found.operator)
        first = by_key.get(key)
        by_key[key] = dataclasses.replace(first, count=first.count + found.count) if first else found
    return [by_key[key] for key in sorted(by_key)]


def split(many: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
    """What was found about the chip, and what a dry run had to assume."""
    return [each for each in many if each.kind != ASSUMED], [each for each in many if each.kind == ASSUMED]


def by_line(ordered: Sequence[Finding]) -> list[tuple[str, int, list[Finding]]]:
    groups = itertools.groupby(ordered, lambda found: (found.file, found.line))
    return [(file, line, list(group)) for (file, line), group in groups]


def totals(found: Sequence[Finding]) -> str:
    counts = Counter(each.kind for each in found)
    return ", ".join(f"{counts[kind]} {kind}" for kind in KINDS if kind != ASSUMED)


def _listed(ordered: Sequence[Finding]) -> Iterator[str]:
    for file, line, group in by_line(ordered):
        yield quoted(file, line)
        for found in group:
            yield f"  {found.kind} [{found.rule}], {counted(found.count, 'call')}: {found.message}"
        yield ""


def as_lines(ordered: Sequence[Finding]) -> list[str]:
    """A report grouped by source line: any assumptions, then the findings and their totals."""
    found, assumed = split(ordered)
    lines = [f"Assumptions. {ABOUT_ASSUMPTIONS}", "", *_listed(assumed)] if assumed else []
    if assumed and found:
        lines += ["Findings:", ""]
    lines += [*_listed(found), f"Findings: {totals(found)}" if found else "No findings."]
    return [printable(line) for line in lines]
