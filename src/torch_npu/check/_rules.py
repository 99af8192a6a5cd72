"""The rules of docs/rules.md, as far as Python needs them."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torch_npu import _C
from torch_npu.check._findings import KINDS


@dataclasses.dataclass(frozen=True)
class Rule:
    id: str
    kind: str
    chips: list[str]
    operators: list[str]
    exceptions: list[str]
    dtypes: list[str]
    when: str
    require: str
    problem: str
    remedy: str
    source: str

    def names(self, operator: str) -> bool:
        """Whether it is for some overload of `operator`."""
        excepted = any(_C._rule_covers(name, operator) for name in self.exceptions if "." not in name)
        return not excepted and any(_C._rule_covers(name, operator) for name in self.operators)


def load() -> None:
    for path in sorted((Path(__file__).parent / "rules").glob("*.rules")):
        _C._load_rules(path.name, path.read_text(encoding="utf-8"))


@functools.cache
def all_rules() -> list[Rule]:
    return [Rule(**fields) for fields in _C._rules()]


def allowable(name: str) -> str:
    """`name` as findings spell it. A misspelt one would silently allow nothing."""
    if not isinstance(name, str):
        raise TypeError(f"check.allow: expected a string, but got {name!r}")
    if "::" in name:
        return name.strip()
    folded = name.strip().lower()
    if folded not in KINDS and all(folded != rule.id for rule in all_rules()):
        expected = f"a rule's id, one of {', '.join(KINDS)}, or an operator such as aten::sort"
        raise ValueError(f"check.allow: expected {expected}, but got {name!r}")
    return folded


def operator_of_another_chip(name: str) -> Callable[..., NoReturn] | None:
    """What `torch_npu.name` is, if upstream has that operator only for chips that we do not follow."""
    qualified = f"npu::{name}"
    if not any(rule.id == "other-chip" and qualified in rule.operators for rule in all_rules()):
        return None

    def missing(*arguments: object, **keywords: object) -> NoReturn:
        _C._check_missing_operator(qualified)
        raise NotImplementedError(f"torch_npu.{name} is not implemented: upstream has it only for some other chips")

    return missing
