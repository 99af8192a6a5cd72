"""Writes docs/unchecked.md from the rules of kind `unchecked`."""

from collections import defaultdict
from pathlib import Path

from torch_npu.check._rules import all_rules

PAGE = Path(__file__).resolve().parents[1] / "docs" / "unchecked.md"
HEAD = """# Unchecked limits

Limits that upstream's pages state for Atlas A2, and for which [the checker](checking.md) has no rule. `make docs`
writes this page from the rule files.
"""


def _cell(text: str) -> str:
    return text.replace("|", "\\|").replace("*", "\\*").replace("<", "&lt;")


def updated_page() -> str:
    rows = defaultdict(list)
    for rule in all_rules():
        if rule.kind == "unchecked":
            names = dict.fromkeys(name.partition("::")[2].partition(".")[0] for name in rule.operators)
            rows[", ".join(f"`{name}`" for name in names)].append(f"| {_cell(rule.problem)} | {_cell(rule.remedy)} |\n")
    tables = (
        f"\n## {names}\n\n| Limit | Why it is not checked |\n|---|---|\n{''.join(rows[names])}"
        for names in sorted(rows)
    )
    return HEAD + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(updated_page())
