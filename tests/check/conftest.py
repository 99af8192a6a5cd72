import sys
import textwrap
import warnings

import pytest

from torch_npu import check
from torch_npu.__main__ import main


@pytest.fixture(autouse=True)
def _error_mode():
    with check.mode("error"), warnings.catch_warnings():
        warnings.simplefilter("ignore", check.CheckWarning)
        check.clear()
        yield


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """The exit status and the output, for a program that is saved as `name`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_NPU_CHECK", "error")

    def run(*arguments, program="", name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(program))
        monkeypatch.setattr(sys, "argv", ["torch_npu", *arguments])
        try:
            status = main() or 0
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capfd.readouterr())

    return run
