"""What `python -m torch_npu check` says of memory."""

import json
import os
import re
from html.parser import HTMLParser

import pytest

from torch_npu.check._memory import Memory, Origin, OutOfMemory, Timeline
from torch_npu.check._report import Report

MIB = 2**20

# On npu:0, random allocations from 80 lines, of which the program keeps its own accounts. On npu:1, known ones.
ACCOUNTS = """\
import copy, json, random, threading, torch
from collections import Counter
torch.npu.memory._record_memory_history(stacks="python", max_entries=7)
weight = torch.ones(2**18, device="npu:1", requires_grad=True)
(weight * 2).sum().backward()
twin = copy.deepcopy(weight.detach())
mask = torch.nn.Transformer.generate_square_subsequent_mask(512, device="npu:1")
halves = torch.empty(1, device="npu:1"), torch.empty(200, device="npu:1")
def churn():
    kept.extend([torch.empty(1, device="npu:1") for _ in range(500)][::2])
kept = []
threads = [threading.Thread(target=churn) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
torch.empty(2**26, dtype=torch.uint8, device="npu:1")

source = "lambda size: torch.empty(size, dtype=torch.uint8, device='npu:0')"
makers = {line: eval(compile("\\n" * (line - 1) + source, "made", "eval")) for line in range(1, 81)}
random.seed(0)
live, held, moments = [], Counter(), []
for _ in range(2999):
    line, size = random.randint(1, 80), 512 * random.randint(1, 99)
    live.append((line, size, makers[line](size - random.randrange(512))))
    held[line] += size
    moments.append(+held)
    while len(live) > random.randint(0, 300) and random.random() < 0.7:
        line, size = live.pop(random.randrange(len(live)))[:2]
        held[line] -= size
trace = torch.npu.memory._snapshot()["device_traces"][0]
json.dump({"moments": moments, "trace": [len(trace), trace[-1]["frames"][0]["filename"]]}, open("own", "w"))
"""


def test_the_accounts(command, tmp_path):
    status, output = command("check", "--json=report", "script.py", program=ACCOUNTS)
    report, own = (json.loads((tmp_path / name).read_text()) for name in ("report", "own"))
    assert (status, report["fits"], report["dry_run"], report["world_size"]) == (0, True, False, None)
    assert own["trace"][0] >= 7 and own["trace"][1] in ("made", str(tmp_path / "script.py"))
    churned, known = report["memory"]

    moments = own["moments"]
    totals = [sum(moment.values()) for moment in moments]
    assert churned["peak_bytes"] == max(totals)
    at_peak = {str(each["origin"]["line"]): each["bytes"] for each in churned["allocations"]}
    assert at_peak == moments[totals.index(max(totals))] != moments[-1]
    timeline = churned["timeline"]
    assert (timeline["allocations"], timeline["allocations_per_sample"], len(timeline["samples"])) == (2999, 8, 375)
    for first, sample in zip(range(0, 2999, 8), timeline["samples"], strict=True):
        highest = max(range(2999)[first : first + 8], key=totals.__getitem__)
        assert (sample["allocation"], sample["bytes"]) == (highest + 1, totals[highest])
        # A sample leaves out all but its 64 largest lines.
        for origin, got in zip(timeline["origins"], sample["bytes_by_origin"], strict=True):
            expected = moments[highest].get(str(origin["line"]), 0)
            assert got == expected or (got == 0 and len(moments[highest]) > 64 and expected < totals[highest] / 64)

    rows = [
        (
            origin["line"],
            origin["backward"],
            os.path.basename(origin["library_file"] or ""),
            each["bytes"],
            each["count"],
        )
        for each in known["allocations"]
        for origin in [each["origin"]]
    ]
    assert sorted(rows) == [
        (4, False, "", MIB, 1),
        (5, True, "", MIB, 1),
        (6, False, "copy.py", MIB, 1),
        (7, False, "transformer.py", MIB, 1),
        (8, False, "", 512 + 1024, 2),
        (10, False, "", 1000 * 512, 1000),
        (14, False, "", 64 * MIB, 1),
    ]
    assert known["peak_bytes"] == sum(row[3] for row in rows)
    assert "Fits, with 60.89 GiB to spare on npu:1.\nCANN's own workspace, HCCL's buffers" in output
    assert "   64.00 MiB  93.4%       1  script.py:14: torch.empty(2**26, " in output
    assert "(backward) script.py:5: (weight * 2)" in output
    assert re.search(r"script.py:7: mask = .*\n +1.00 MiB +1.5% +1 +of that, torch/nn/modules/transformer.py:", output)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


# The second result of frexp is refused after the kernel has run, where other requests are refused before.
RUNS_OUT = """\
# coding: latin-1
import torch
torch.npu.set_per_process_memory_fraction(10.5 / 62420, 0)
kept = torch.ones(2**20, device="npu:0")  # <script>alert(1)</script> &amp; \xe9 \x1b[2J
torch.empty(6 * 2**20, dtype=torch.uint8, device="npu:0")
torch.ones(2, dtype=torch.float64).npu().repeat_interleave(2)  # </code><img src=x>
for device in "npu:1", "npu:0":
    try:
        torch.empty(2**50, device=device)
    except torch.OutOfMemoryError:
        pass
try:
    torch.frexp(kept)
except torch.OutOfMemoryError as error:
    raise ValueError("of another type") from error
"""


def test_running_out_and_the_page(command, tmp_path):
    name = os.fsdecode(b"<img src=x onerror=y>\"'&lt;\xff.py")
    shown = "<img src=x onerror=y>\"'&lt;\\udcff.py"
    (tmp_path / name).write_bytes(RUNS_OUT.encode("latin-1"))
    status, output = command("check", "--json=report", "--html=page", name, "</title><iframe>")
    output = output[output.index("torch_npu check, for") :]
    report, page = json.loads((tmp_path / "report").read_text()), Page(tmp_path / "page")
    assert (status, report["fits"]) == (1, False)
    fatal, caught = (used["out_of_memory"] for used in report["memory"])
    assert (fatal["origin"]["line"], fatal["requested_bytes"], fatal["count"], fatal["caught"]) == (
        13,
        4 * MIB,
        2,
        False,
    )
    assert [(each["origin"]["line"], each["bytes"]) for each in fatal["allocations"]] == [(4, 4 * MIB), (13, 4 * MIB)]
    assert [each["origin"]["line"] for each in report["memory"][0]["allocations"]] == [5, 4]
    assert (caught["origin"]["line"], caught["requested_bytes"], caught["caught"]) == (9, 2**52, True)

    for text in (output, page.text):
        assert "Out of memory on npu:0" in text and "did not catch the error" in text and "Fits" not in text
        assert f"{shown}:13 asked for 4.00 MiB, with 8.00 MiB allocated and 2.50 MiB free." in text
        assert "The memory fraction allowed 10.50 MiB." in text and "the last of 2 requests" in text
        assert "when memory ran out" in text and "CANN's own workspace" in text and "Dry run" not in text
        assert "# <script>alert(1)</script> &amp; \xe9 \\x1b[2J" in text and "# </code><img src=x>" in text
        assert "would refuse aten::repeat_interleave" in text and "\x1b" not in text
    assert "peak 10.00 MiB" in page.text and "out of memory: +4.00 MiB" in page.text
    assert {"svg", "path", "table", "details"} <= page.tags and not page.tags & {"script", "img", "iframe", "link"}
    assert not page.attributes & {"src", "href", "onerror"} and not re.search(r"url\(|@import", page.text)


def test_forked_children_and_threads(command, tmp_path):
    program = """\
        import multiprocessing, threading, torch
        def use(device, size):
            torch.empty(size, dtype=torch.uint8, device=device)
        for size in 2**22, 2**23, 2**21:
            child = multiprocessing.get_context("fork").Process(target=use, args=("npu:0", size))
            child.start(), child.join()
        thread = threading.Thread(target=use, args=("npu:1", 2**40))
        thread.start(), thread.join()
    """
    status, output = command("check", "--json=report", "script.py", program=program)
    of_children, of_thread = json.loads((tmp_path / "report").read_text())["memory"]
    assert (status, of_children["peak_bytes"], of_thread["out_of_memory"]["caught"]) == (0, 2**23, False)
    assert "script.py:3 asked for 1.00 TiB" in output


@pytest.mark.parametrize(
    ("available", "caught", "status", "fits", "said"),
    [
        (None, True, 0, True, "Fits, with 4.00 MiB to spare"),
        (None, True, 3, None, "The program failed"),
        (MIB - 1, True, 0, False, "caught the error and went on"),
        (MIB - 1, True, 3, False, "caught the error, but failed"),
        (MIB, False, 1, None, "The chip had room"),
    ],
)
def test_verdicts(available, caught, status, fits, said):
    failure = available and OutOfMemory(Origin("a.py", 1, False), MIB, 0, available, 1.0, 0, 1, caught, [])
    used = Memory(0, "chip", MIB, 5 * MIB, [], failure, Timeline(0, 1, [], []))
    verdict = Report(["a.py"], "chip", False, None, None, status, True, [], [used]).verdict
    assert verdict.fits is fits and said in " ".join([verdict.headline, *verdict.details])


# 64 GiB of weights, and as much of gradients, which no one device could hold.
SHARDED = """\
import os, torch, torch_npu
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("hccl")
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
model = torch.nn.Sequential(*(torch.nn.Linear(2**15, 2**15, bias=False, device="meta") for _ in range(16)))
for part in *model, model:
    fully_shard(part)
model.to_empty(device="npu")
loss = model(torch.randn(8, 2**15, device="npu")).sum()
loss.backward()
loss.item(), loss.item()
loss.nonzero()
for name in "assumed", "assumed-value":
    with torch_npu.check.allow(name):
        loss.item()
torch.tensor([2, 1]).npu().argsort()
"""


def test_a_dry_run_as_one_rank_of_many(command, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_NPU_DEVICE_COUNT")
    options = ["--dry-run", "--world-size=64", "--rank=11", "--json=report", "--sarif=sarif", "--html=page"]
    status, output = command("check", *options, "script.py", program=SHARDED)
    report = json.loads((tmp_path / "report").read_text())
    assert (status, report["fits"], report["dry_run"], report["world_size"], report["rank"]) == (0, True, True, 64, 11)
    (used,) = report["memory"]
    assert used["device"] == 3
    assert sum(each["bytes"] for each in used["allocations"] if each["origin"]["line"] == 8) == 2**36 // 64

    assumed = [(each["rule"], each["line"], each["count"]) for each in report["assumptions"]]
    assert assumed == [("assumed-value", 11, 2), ("assumed-shape", 12, 1)]
    assert [each["rule"] for each in report["findings"]] == ["ai-cpu"]
    (run,) = json.loads((tmp_path / "sarif").read_text())["runs"]
    assert [result["level"] for result in run["results"]] == ["note", "note", "warning"]
    for text in (output, Page(tmp_path / "page").text):
        assert text.index("Dry run. No values were computed") < text.index("Some shapes were assumed")
        assert text.index("Assumptions") < text.index("script.py:11") and "0 refused, 0 race, 1 slow, 0 differs" in text
