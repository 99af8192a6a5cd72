import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[1] / "tools" / "conformance.py"

FILES = {
    "test_script.py": """
        import os, pathlib, time, unittest
        import torch, torch_npu
        from torch_npu.testing.testcase import TestCase, run_tests

        class A(TestCase):
            def test_1_devices(self):
                self.assertEqual(torch.ones(2, device="npu:1").sum().item(), SET_IN_MAIN)
                torch_npu.get_npu_format(torch.ones(2).npu())
            def test_2_crash(self):
                os.abort()
            def test_3_hang(self):
                while not pathlib.Path(__file__).with_name("mended").exists():
                    time.sleep(0.1)
            def test_4_subtests(self):
                for size in (3, 0):
                    with self.subTest(size):
                        if size:
                            raise ValueError(f"size {size} \\x1b[H")
            @unittest.skip("another chip")
            def test_5_skip(self):
                pass
            def test_6_exit(self):
                os._exit(0)
            def test_7_after(self):
                pass

        class B(TestCase):
            @classmethod
            def setUpClass(cls):
                raise ValueError("size 40 \\x1b[H")
            def test_kept_back(self):
                pass

        if __name__ == "__main__":
            SET_IN_MAIN = 2
            run_tests()
    """,
    "test_import.py": """
        import unittest, mended_module
        class C(unittest.TestCase):
            def test_a(self): pass
            def test_b(self): pass
        unittest.main()
    """,
    "nested/test_functions.py": """
        import os, pytest
        @pytest.mark.parametrize("n", [0, 1])
        def test_number(n): assert n
        def test_crash(): os.abort()
        def test_skip(): pytest.skip("another chip")
    """,
    "nested/test_syntax.py": "def (",
    "test_ascend.py": """
        import torch_npu
        def test_operator(): torch_npu.npu_rms_norm
    """,
}


def conformance(*arguments):
    return subprocess.run([sys.executable, TOOL, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def verdicts(report):
    return {entry["case"]: (entry["outcome"], entry["cause"]) for entry in json.loads(report.read_text())}


def test_a_folder_is_run_reported_and_rerun(tmp_path):
    (tmp_path / "nested").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    report = tmp_path / "report.json"

    done = conformance(tmp_path, "--aten-only", "--report", report, "--timeout", 8, "--jobs", 2)
    found = verdicts(report)
    assert found.pop("(file)")[1].startswith("SyntaxError")
    missing = ("failed", "ModuleNotFoundError: No module named 'mended_module'")
    assert found == {
        "A.test_1_devices": ("passed", ""),
        "A.test_2_crash": ("failed", "crash: Aborted"),
        "A.test_3_hang": ("failed", "time-out"),
        "A.test_4_subtests": ("failed", "ValueError: size N \x1b[H"),
        "A.test_5_skip": ("skipped", "another chip"),
        "A.test_6_exit": ("failed", "crash: exit status 0"),
        "A.test_7_after": ("passed", ""),
        "B.test_kept_back": ("failed", "ValueError: size N \x1b[H"),
        "C.test_a": missing,
        "C.test_b": missing,
        "test_number[0]": ("failed", "AssertionError: assert N"),
        "test_number[1]": ("passed", ""),
        "test_crash": ("failed", "crash: Aborted"),
        "test_skip": ("skipped", "another chip"),
    }
    assert done.returncode == 1
    assert "     2  ValueError: size N \\x1b[H" in done.stdout
    assert done.stdout.endswith("4 files: 3 of 13 cases passed (23.0%), 10 failed, 2 skipped, 0 set aside\n")

    (tmp_path / "mended").touch()
    (tmp_path / "mended_module.py").touch()
    (tmp_path / "aside").write_text("# a comment\n*::*crash  # on purpose\n")
    files = [tmp_path / "test_script.py", tmp_path / "test_import.py"]
    files.append(tmp_path / "test_ascend.py")
    done = conformance(*files, "--rerun", "--report", report, "--set-aside", tmp_path / "aside")
    assert "1 skipped" not in done.stdout
    assert done.stdout.endswith("5 files: 7 of 12 cases passed (58.3%), 5 failed, 2 skipped, 2 set aside\n")
    assert conformance("--report", report).stdout.endswith("(50.0%), 7 failed, 2 skipped, 0 set aside\n")


def test_variables_that_a_file_sets_first_reach_the_import(tmp_path):
    program = """
        import os
        os.environ["TORCH_TRANSFER_TO_NPU"] = "1"
        import torch, torch_npu

        def test_crash():
            os.abort()
        def test_cuda():
            assert torch.ones(1, device="cuda:1").is_npu
    """
    (tmp_path / "test_first.py").write_text(textwrap.dedent(program))
    assert "1 of 2 cases passed" in conformance(tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a PATH or --report"),
        (["--rerun"], "--rerun needs --report"),
        (["no such folder"], "neither a file nor a folder"),
        (["--report", "no such report"], "No such file"),
        ([TOOL, "--jobs", "0"], "expected a positive number"),
    ],
)
def test_bad_arguments(arguments, message):
    done = conformance(*arguments)
    assert done.returncode == 2
    assert message in done.stderr
