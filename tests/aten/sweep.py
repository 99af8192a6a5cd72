"""Compares npu with the CPU on PyTorch's OpInfo and module_db samples, gradients included.

    python tests/aten/sweep.py           # the quick sample: each entry in one dtype, on its first samples
    python tests/aten/sweep.py --full    # every sample in fp32, fp16 and bf16

aten_compare.py says what counts as a match, and aten_exceptions.py lists the entries that do not.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

from aten_exceptions import reason_for

WORKER = Path(__file__).with_name("aten_worker.py")
DTYPES = ("float32", "float16", "bfloat16")
QUICK_SAMPLES = 2
TARGET = 0.99
TOGETHER = "OpInfo and module_db"
COLUMNS = {
    "CLOSE": "close",
    "AS_ACCURATE": "as accurate",
    "WITHIN_NOISE": "within noise",
    "RANDOM": "random",
    "UNINITIALISED": "uninitialised",
    "MISMATCH": "mismatch",
}


def run(full=False, samples=None, only="", seed=0, dtypes=DTYPES):
    """Yields a record for each entry and dtype. An entry that kills the worker is a mismatch, and the rest go on."""
    samples = samples or (None if full else QUICK_SAMPLES)
    settings = {"full": full, "samples": samples, "only": only, "seed": seed, "dtypes": dtypes}
    command = [sys.executable, str(WORKER), json.dumps(settings)]
    done = 0
    while True:
        started = None
        with subprocess.Popen([*command, str(done)], stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout:
                record = json.loads(line)
                started = None if "outcome" in record else record
                if started is None:
                    done += 1
                    yield record
        if started is None:
            if worker.returncode != 0:
                raise RuntimeError(f"the worker exited with status {worker.returncode} outside any entry")
            return
        done += 1
        yield started | {"outcome": "MISMATCH", "detail": f"the worker exited with status {worker.returncode}"}


def reason(record):
    return reason_for(record["suite"], record["name"], record["dtype"])


def title(record):
    return f"{record['suite']} {record['name']} {record['dtype']}"


def unexplained(records):
    failed = (record for record in records if record["outcome"] == "MISMATCH" and reason(record) is None)
    return [f"{title(record)}: {' '.join(record['detail'].split())[:400]}" for record in failed]


def tally(records):
    """The outcomes by suite and dtype, without the entries that the CPU cannot run."""
    counts = defaultdict(Counter)
    for record in records:
        if record["outcome"] in COLUMNS:
            counts[record["suite"], record["dtype"]][record["outcome"]] += 1
            if record["suite"] in ("OpInfo", "module_db"):
                counts[TOGETHER, record["dtype"]][record["outcome"]] += 1
    return dict(sorted(counts.items()))


def matching_share(counts):
    return 1 - counts["MISMATCH"] / counts.total()


def print_report(records):
    print("| Suite | dtype | Entries | Matching | " + " | ".join(COLUMNS.values()) + " |")
    print("|---" * (4 + len(COLUMNS)) + "|")
    for (suite, dtype), counts in tally(records).items():
        cells = [suite, dtype, counts.total(), f"{matching_share(counts):.1%}", *(counts[key] for key in COLUMNS)]
        print("| " + " | ".join(map(str, cells)) + " |")
    print(f"\n{sum(record.get('calls', 0) for record in records):,} calls matched.")
    notes = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record["outcome"] == "NO_REFERENCE":
            notes["Not counted, since the CPU runs none of the samples"][record["suite"], record["name"]].append(
                record["dtype"]
            )
        elif record["outcome"] == "MISMATCH" and reason(record):
            notes[f"Exception: {reason(record)}"][record["suite"], record["name"]].append(record["dtype"])
    for note, entries in notes.items():
        print(f"\n{note}")
        for (suite, name), dtypes in entries.items():
            print(f"  {suite} {name} ({', '.join(dtypes)})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true", help="every dtype and sample")
    parser.add_argument("--samples", type=int, help="only the first SAMPLES of each entry")
    parser.add_argument("--only", default="", help="a regular expression, searched for in 'suite entry dtype'")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, help="such as float64, complex64 or int64")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a file that gets each entry's record as a line of JSON")
    options = parser.parse_args()

    records = []
    for record in run(options.full, options.samples, options.only, options.seed, options.dtypes):
        records.append(record)
        if options.log:
            with options.log.open("a" if len(records) > 1 else "w") as log:
                print(json.dumps(record), file=log)
    print_report(records)

    problems = unexplained(records) if records else [f"no entry matches {options.only!r}"]
    if options.full and not options.samples:
        # Not a failure, since rounding depends on the processor and the thread count.
        for record in records:
            if record["outcome"] != "MISMATCH" and reason(record):
                print(f"{title(record)} matches here, though it is listed as an exception.")
    if options.full and not options.only:
        for (suite, dtype), counts in tally(records).items():
            if suite == TOGETHER and matching_share(counts) < TARGET:
                problems.append(f"{suite} {dtype}: under {TARGET:.0%}")
    for problem in problems:
        print(f"FAILED {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
