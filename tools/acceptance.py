"""Runs a folder of programs written for torch_npu, as scripts and under pytest. A skipped case is a failure."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

WITH_INTERNAL_FORMATS = """
import runpy, sys, torch, torch_npu
torch.npu.config.allow_internal_format = True
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def passes(label: str, *arguments: str) -> bool:
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    cases = re.search(r"Ran ([1-9]\d*) test|([1-9]\d*) passed", done.stdout)
    if done.returncode != 0 or cases is None or "skipped" in done.stdout:
        print(f"FAILED {label}\n{done.stdout}")
        return False
    print(f"ok {label}: {cases[1] or cases[2]} cases")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    programs = sorted(parser.parse_args().folder.glob("test_*.py"))
    if not programs:
        parser.error("the folder has no test_*.py")
    results = [passes("all under pytest", "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, programs))]
    for program in programs:
        results.append(passes(program.name, str(program)))
        results.append(passes(f"{program.name} with internal formats", "-c", WITH_INTERNAL_FORMATS, str(program)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
