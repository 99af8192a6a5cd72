"""The time and the host memory of dry runs, start-up included."""

import os
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "size_llama.py"
CASES = [("8b", 8), ("70b", 64)]


def main() -> None:
    print("| Two FSDP2 training steps | Time | Host memory | Device peak |\n|---|--:|--:|--:|")
    for model, ranks in CASES:
        command = [sys.executable, "-m", "torch_npu", "check", "--dry-run", f"--world-size={ranks}"]
        start = time.perf_counter()
        with subprocess.Popen([*command, EXAMPLE, "--model", model], stdout=subprocess.PIPE, text=True) as run:
            assert run.stdout is not None
            report = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)  # the largest of it and its children
        if status != 0:
            raise SystemExit(report)
        seconds = time.perf_counter() - start
        peak = int(report.partition(" peak ")[2].split()[0].replace(",", ""))
        sizes = f"{usage.ru_maxrss / 2**10:.0f} MiB | {peak / 2**30:.1f} GiB"
        print(f"| Llama {model.upper()}, one rank of {ranks} | {seconds:.0f} s | {sizes} |")


if __name__ == "__main__":
    main()
