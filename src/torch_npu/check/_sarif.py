"""Findings as SARIF 2.1.0, which code-scanning services show beside the source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch_npu.check._findings import ASSUMED, Finding
from torch_npu.check._text import short_path
from torch_npu.version import __version__


def _message(text: str) -> dict[str, str]:
    """Braces would be read as placeholders, and `[text](target)` as a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "\\](")}


def _location(file: str, line: int) -> dict[str, Any]:
    path = Path(short_path(file))
    artifact = {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())}
    return {"physicalLocation": {"artifactLocation": artifact, "region": {"startLine": max(line, 1)}}}


def _result(found: Finding) -> dict[str, Any]:
    result = {
        "ruleId": found.rule,
        "level": "error" if found.is_error else "note" if found.kind == ASSUMED else "warning",
        "message": _message(found.message),
        "locations": [_location(found.file, found.line)],
        "occurrenceCount": found.count,
    }
    if found.other_file is not None:
        earlier = _location(found.other_file, found.other_line or 0)
        result["relatedLocations"] = [earlier | {"id": 1, "message": _message("The earlier access.")}]
    return result


def as_sarif(findings: Sequence[Finding], succeeded: bool) -> dict[str, Any]:
    rules = [
        {"id": found.rule, "shortDescription": _message(f"{found.kind}: {found.rule}"), "help": _message(found.remedy)}
        for found in {found.rule: found for found in findings}.values()
    ]
    run = {
        "tool": {"driver": {"name": "torch_npu check", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": succeeded}],
        "results": [_result(found) for found in findings],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
