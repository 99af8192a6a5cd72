"""`python -m torch_npu check` and `python -m torch_npu rules`."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from torch_npu import _C
from torch_npu.check import _collection
from torch_npu.check._findings import as_lines
from torch_npu.check._rules import all_rules
from torch_npu.check._sarif import as_sarif


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings to FILE as JSON")
    parser.add_argument("--sarif", type=Path, metavar="FILE", help="also write them as SARIF 2.1.0")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script.py [args]")


def _run(command: list[str], folder: str) -> int:
    """The program's exit status, as a shell gives it."""
    settings = {"TORCH_NPU_CHECK": "warn", _collection.FOLDER_VARIABLE: folder}
    with subprocess.Popen([sys.executable, *command], env=os.environ | settings) as program:
        # Ctrl-C reaches the program too. Either signal stops it alone, so that there is still a report.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_terminate = signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        status = program.wait()
    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGTERM, on_terminate)
    return 128 - status if status < 0 else status


def _size(count: int) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / unit:.2f} {name}"


def _check_arguments(parser: argparse.ArgumentParser, program: list[str], options: argparse.Namespace) -> None:
    """Before the run, which may be long."""
    if not program:
        parser.error("expected a script to run")
    if not options.is_module and not os.path.exists(program[0]):
        parser.error(f"expected a script, but there is no file {program[0]!r}")
    reports = [path for path in (options.json, options.sarif) if path]
    if len({path.resolve() for path in [*reports, Path(program[0])]}) <= len(reports):
        parser.error("expected the script, --json and --sarif to be different files")
    for path in reports:
        # As in `check --json train.py config.py`, where the report's own name was left out.
        if path.suffix == ".py":
            parser.error(f"expected the name of a report to write, but got the program {str(path)!r}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            parser.error(f"cannot write a report to {str(path)!r}")


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    _check_arguments(parser, program, options)
    chip = _C._chip().name
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        status = _run(["-m" if options.is_module else "--", *program], folder)
        findings, memory = _collection.gather(Path(folder))

    chip = memory[0].chip if memory else chip  # the program may have chosen another
    if options.json:
        report = {"chip": chip, "exit_status": status, "findings": findings, "memory": memory}
        options.json.write_text(json.dumps(report, default=dataclasses.asdict, indent=2) + "\n")
    if options.sarif:
        options.sarif.write_text(json.dumps(as_sarif(findings, status == 0), indent=2) + "\n")

    lines = ["", f"torch_npu check, for {chip}", "", *as_lines(findings)]
    for used in memory:
        share = f"{_size(used.capacity_bytes)} ({used.peak_bytes / used.capacity_bytes:.1%})"
        lines += [f"Peak memory on npu:{used.device}: {_size(used.peak_bytes)} of {share}"]
    if not memory:
        lines += ["No device memory was seen in use."]
    if status != 0:
        lines += [f"The program ended with status {status}, so what it did not reach is unchecked."]
    with contextlib.suppress(BrokenPipeError):
        print("\n".join(lines), flush=True)
    return status or int(any(found.is_error for found in findings))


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
