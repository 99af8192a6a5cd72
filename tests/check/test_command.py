"""`python -m torch_npu check` and `rules`."""

import json

import pytest

FAULTY = """\
import sys, torch
print(__name__, sys.argv[1:])
wide = torch.ones(2, dtype=torch.float64).npu()
for _ in range(3):
    wide.repeat_interleave(2)
torch.empty(2**30, dtype=torch.uint8, device="npu:1")
torch.npu.reset_peak_memory_stats(1)
x = torch.tensor([2, 1]).npu().argsort()
with torch.npu.stream(torch.npu.Stream()):
    x + 1  # \x1b[2J
print("the end")
"""


def test_reports(command, tmp_path):
    name = "a {b}](c).py"
    status, output = command("check", "--json", "j", "--sarif=s", name, "--json", "-m", program=FAULTY, name=name)
    assert status == 1
    assert "__main__ ['--json', '-m']\nthe end\n" in output
    assert f"{name}:5: wide.repeat_interleave(2)\n  refused [dtype], 3 calls: Ascend910B3 would refuse" in output
    assert "Findings: 1 refused, 1 race, 1 slow, 0 differs" in output
    assert "Peak memory on npu:1: 1.00 GiB of 60.96 GiB (1.6%)" in output
    assert "\x1b" not in output and "CheckWarning" not in output

    report = json.loads((tmp_path / "j").read_text())
    found = [(each["kind"], each["line"], each["count"], each["other_line"]) for each in report["findings"]]
    assert found == [("refused", 5, 3, None), ("slow", 8, 1, None), ("race", 10, 1, 8)]
    assert (report["chip"], report["exit_status"], report["memory"][1]["peak_bytes"]) == ("Ascend910B3", 0, 2**30)

    (run,) = json.loads((tmp_path / "s").read_text())["runs"]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["dtype", "ai-cpu", "stream-race"]
    assert [result["level"] for result in run["results"]] == ["error", "warning", "error"]
    race = run["results"][2]
    assert race["relatedLocations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20%7Bb%7D%5D%28c%29.py"},
        "region": {"startLine": 8},
    }
    assert "a {{b}}\\](c).py" in race["message"]["text"]


def test_slowness_alone_passes(command):
    status, output = command("check", "-m", "script", program="import torch; torch.tensor([2, 1]).npu().argsort()")
    assert status == 0
    assert "0 refused, 0 race, 1 slow" in output


def test_findings_of_child_processes_and_before_a_crash_are_kept(command):
    program = """
        import os, subprocess, sys, torch
        torch.ones(2, dtype=torch.float64).npu().repeat_interleave(2)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "child"])
            os.kill(os.getpid(), 9)
    """
    status, output = command("check", "script.py", program=program)
    assert status == 137
    assert "refused [dtype], 2 calls" in output and "ended with status 137" in output
    assert "No verdict.\n  A process was cut short" in output


def test_a_program_that_never_uses_the_device(command):
    status, output = command("check", "script.py", program="raise SystemExit(3)")
    assert status == 3
    assert "No findings." in output and "No device memory" in output


@pytest.mark.parametrize(
    ("options", "devices", "expected"),
    [
        (["--world-size=64"], " ", "meta 0 64 0 8 0 8"),
        (["--world-size=64", "--rank=43"], " ", "meta 43 64 3 8 5 8"),
        (["--world-size=12", "--rank=9"], " ", "meta 9 12 1 4 1 2"),
        (["--world-size=3", "--rank=2"], " ", "meta 2 3 2 3 0 1"),
        (["--world-size=64", "--rank=43"], "2", "meta 43 64 1 2 21 32"),
    ],
)
def test_a_rank_gets_the_variables_of_torchrun(command, monkeypatch, options, devices, expected):
    monkeypatch.setenv("TORCH_NPU_DEVICE_COUNT", devices)
    monkeypatch.setenv("MASTER_PORT", "29500")
    program = """
        import os
        names = "TORCH_NPU_ENGINE RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
        print(*(os.environ[name] for name in [*names.split(), "MASTER_ADDR", "MASTER_PORT"]))
    """
    status, output = command("check", "--dry-run", *options, "script.py", program=program)
    assert status == 0 and output.startswith(f"{expected} 127.0.0.1 0\n")
    assert "as rank {} of {}\nDry run. No values were computed".format(*expected.split()[1:3]) in output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "expected a script"),
        (["absent.py"], "no file 'absent.py'"),
        (["--json", "absent/report", "script.py"], "cannot write"),
        (["--json", ".", "script.py"], "cannot write"),
        (["--json", "same", "--sarif", "./same", "script.py"], "different files"),
        (["--json", "script.py", "-m", "other"], "name of a report"),
        (["--html", "absent/report", "script.py"], "cannot write"),
        (["--html", "script.py/report", "script.py"], "cannot write"),
        (["--html", "same", "--json", "same", "script.py"], "different files"),
        (["--html", "script.py", "-m", "other"], "name of a report"),
        (["--world-size", "8", "script.py"], "needs --dry-run"),
        (["--dry-run", "--rank", "0", "script.py"], "needs --world-size"),
        (["--dry-run", "--world-size", "0", "script.py"], "expected 1 to 131072, but got 0"),
        (["--dry-run", "--world-size", "10000000000", "script.py"], "expected 1 to 131072"),
        (["--dry-run", "--world-size", "2.5", "script.py"], "invalid int"),
        (["--dry-run", "--world-size", "8", "--rank", "8", "script.py"], "expected 0 to 7, but got 8"),
        (["--dry-run", "--world-size", "8", "--rank", "-1", "script.py"], "expected 0 to 7, but got -1"),
    ],
)
def test_bad_arguments_stop_it_before_the_run(command, tmp_path, arguments, complaint):
    status, output = command("check", *arguments, program="print('ran')")
    assert status == 2 and complaint in output and "ran\n" not in output
    assert (tmp_path / "script.py").read_text() == "print('ran')"


def test_rules(command):
    status, output = command("rules", "torch_npu.npu_quant_matmul")
    assert status == 0 and "65535" in output and "[host-tensor] refused" in output and "source:" in output
    assert "operators: npu::* atb::*" in command("rules", "host-tensor")[1]
    assert command("rules", "no_such_operator")[0] == 1
