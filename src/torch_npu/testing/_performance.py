"""Run times of tests, kept from one run to the next when ``PERF_TEST_ENABLE`` is set."""

import atexit
import json
import os
import threading
from pathlib import Path

PERF_TEST_ENABLE = os.environ.get("PERF_TEST_ENABLE", "").lower() in {"1", "on", "true", "y", "yes"}
PERF_BASELINE_FILE = os.path.realpath(os.environ.get("PERF_BASELINE_FILE", "performance_baseline.json"))

_REGRESSION = 1.2
_IMPROVEMENT = 0.9


class Baseline:
    """Seconds per test id, backed by a JSON file."""

    def __init__(self, baselineFile: str | os.PathLike[str]) -> None:
        self._path = Path(baselineFile)
        self._lock = threading.Lock()
        self._seconds: dict[str, float] = json.loads(self._path.read_text()) if self._path.exists() else {}

    def get_baseline(self, resourceId: str) -> float | None:
        return self._seconds.get(resourceId)

    def set_baseline(self, resourceId: str, baseline: float) -> None:
        with self._lock:
            self._seconds[resourceId] = baseline

    def save_baseline(self) -> None:
        with self._lock:
            self._path.touch(mode=0o600)
            self._path.write_text(json.dumps(self._seconds))


PerfBaseline = Baseline(PERF_BASELINE_FILE)


@atexit.register
def dump_baseline() -> None:
    """Write the baseline file if performance testing is on. Runs at exit."""
    if PERF_TEST_ENABLE:
        PerfBaseline.save_baseline()


def judge_run_time(test_id: str, seconds: float) -> str | None:
    """Record a first or clearly better time. Return a complaint about a clearly worse one."""
    best = PerfBaseline.get_baseline(test_id)
    if best is None or seconds < best * _IMPROVEMENT:
        PerfBaseline.set_baseline(test_id, seconds)
    elif best and seconds > best * _REGRESSION:
        return f"Performance test failed: took {seconds:.6f} s against a baseline of {best:.6f} s"
    return None
