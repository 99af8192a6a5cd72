"""What the checker has found, and how it is shown to a person."""

import dataclasses
import itertools
import linecache
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from torch_npu import _C

KINDS = ("refused", "race", "slow", "differs")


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


def short_path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def _printable(text: str) -> str:
    """File names, source lines and arguments must not be able to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def as_lines(ordered: Sequence[Finding]) -> list[str]:
    """A report grouped by source line, which ends with the totals."""
    lines = []
    for (file, line), group in itertools.groupby(ordered, lambda found: (found.file, found.line)):
        lines += [f"{short_path(file)}:{line}: {linecache.getline(file, line).strip()}"]
        for found in group:
            calls = "1 call" if found.count == 1 else f"{found.count} calls"
            lines += [f"  {found.kind} [{found.rule}], {calls}: {found.message}"]
        lines += [""]
    totals = Counter(found.kind for found in ordered)
    lines += ["Findings: " + ", ".join(f"{totals[kind]} {kind}" for kind in KINDS) if ordered else "No findings."]
    return [_printable(line) for line in lines]
