import os
import subprocess
import sys
from pathlib import Path


def test_the_suite_of_the_meta_engine():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent]
    settings = os.environ | {"TORCH_NPU_ENGINE": " Meta "}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
