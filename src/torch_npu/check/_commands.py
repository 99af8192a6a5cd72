"""`python -m torch_npu check` and `python -m torch_npu rules`."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

from torch_npu import _C
from torch_npu.check import _collection, _launch
from torch_npu.check._html import as_html
from torch_npu.check._report import Report, as_json, as_text
from torch_npu.check._rules import all_rules
from torch_npu.check._sarif import as_sarif

# By option.
_FORMATS: dict[str, Callable[[Report], str]] = {
    "json": lambda report: json.dumps(as_json(report), indent=2),
    "sarif": lambda report: json.dumps(as_sarif(report.findings, report.exit_status == 0), indent=2),
    "html": as_html,
}


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dry-run", action="store_true", help="compute no values, so that a model of any size runs in little memory")
    add("--world-size", type=int, metavar="N", help="in a dry run, let one process stand for a rank of N")
    add("--rank", type=int, metavar="R", help="which rank that is (default: 0)")
    add("--json", type=Path, metavar="FILE", help="also write the report to FILE as JSON")
    add("--sarif", type=Path, metavar="FILE", help="also write the findings as SARIF 2.1.0")
    add("--html", type=Path, metavar="FILE", help="also write the report as one page, with a timeline of memory")
    add("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    add("program", nargs=argparse.REMAINDER, metavar="script.py [args]")


def _check_files(parser: argparse.ArgumentParser, program: list[str], is_module: bool, reports: list[Path]) -> None:
    """Before the run, which may be long."""
    if not program:
        parser.error("expected a script to run")
    if not is_module and not os.path.exists(program[0]):
        parser.error(f"expected a script, but there is no file {program[0]!r}")
    if len({path.resolve() for path in [*reports, Path(program[0])]}) <= len(reports):
        parser.error("expected the script, --json, --sarif and --html to be different files")
    for path in reports:
        # As in `check --json train.py config.py`, where the report's own name was left out.
        if path.suffix == ".py":
            parser.error(f"expected the name of a report to write, but got the program {str(path)!r}")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"cannot write a report to {str(path)!r}")


def _chosen_rank(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int | None:
    size, rank = options.world_size, options.rank or 0
    if size is None:
        if options.rank is not None:
            parser.error("--rank needs --world-size")
        return None
    if not options.dry_run:
        parser.error("--world-size needs --dry-run. To run every rank, check `-m torch.distributed.run ...`")
    if not 1 <= size <= _launch.MOST_RANKS:
        parser.error(f"--world-size: expected 1 to {_launch.MOST_RANKS}, but got {size}")
    if not 0 <= rank < size:
        parser.error(f"--rank: expected 0 to {size - 1}, but got {rank}")
    return rank


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    with contextlib.suppress(BrokenPipeError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    paths = {name: path for name in _FORMATS if (path := getattr(options, name))}
    _check_files(parser, program, options.is_module, list(paths.values()))
    rank = _chosen_rank(parser, options)
    chip = _C._chip().name

    settings = {"TORCH_NPU_CHECK": "warn"}
    if options.dry_run:
        settings["TORCH_NPU_ENGINE"] = _launch.DRY_ENGINE
    if rank is not None:
        settings |= _launch.rank_variables(rank, options.world_size)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings[_collection.FOLDER_VARIABLE] = folder
        status = _launch.run(["-m" if options.is_module else "--", *program], settings)
        seen = _collection.gather(Path(folder))

    # The program and its environment have the last word on the chip and the engine.
    report = Report(
        program=["-m", *program] if options.is_module else program,
        chip=seen.memory[0].chip if seen.memory else chip,
        dry_run=_launch.DRY_ENGINE in seen.engines if seen.engines else options.dry_run,
        world_size=options.world_size,
        rank=rank,
        exit_status=status,
        is_complete=seen.is_complete,
        findings=seen.findings,
        memory=seen.memory,
    )
    _show(as_text(report))
    for name, path in paths.items():
        try:
            path.write_text(_FORMATS[name](report) + "\n", encoding="utf-8")
        except OSError as error:
            parser.exit(1, f"{parser.prog}: cannot write a report to {str(path)!r}: {error.strerror}\n")
    return status or int(any(found.is_error for found in seen.findings))


def show_rules(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    """Those of one operator, or those with one id."""
    wanted = options.name.strip().removeprefix("torch_npu.").removeprefix("torch.")
    spaces = {name.partition("::")[::2] for rule in all_rules() for name in rule.operators}
    names = {f"{space}::{wanted}" for space, name in spaces if name.partition(".")[0] == wanted}
    names = {wanted} if "::" in wanted else names
    shown = [rule for rule in all_rules() if rule.id == wanted.lower() or any(map(rule.names, names))]
    if not shown:
        parser.exit(1, f"{parser.prog}: no rule has the id or names the operator {wanted!r}\n")
    for rule in shown:
        print(f"[{rule.id}] {rule.kind}, on {' and '.join(rule.chips)}")
        for field in ("operators", "dtypes", "when", "require", "problem", "remedy", "source"):
            if (value := getattr(rule, field)) and not (field == "operators" and names):
                text = value if isinstance(value, str) else " ".join(value)
                print(textwrap.fill(f"{field}: {text}", 120, initial_indent="  ", subsequent_indent="    "))
    return 0
