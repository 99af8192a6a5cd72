"""examples/train_distributed.py learns, resumes on any number of ranks, and survives a kill while it saves."""

import os
import re
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
from rank_pool import DIED

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_distributed.py"
STEPS = 4
# Ranks round their own gradients to bf16, so their number shows in the losses. A fresh optimizer moves one by 5e-2.
ROUNDING = 2e-3


def options(steps, folder=None):
    return ["--batch-size=4", f"--steps={steps}", *([f"--checkpoints={folder}"] if folder else [])]


def killed_while_writing():
    from torch.distributed.checkpoint import filesystem

    write, written = filesystem._write_item, []

    def write_a_few(*arguments, **keywords):
        if len(written) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        written.append(write(*arguments, **keywords))
        return written[-1]

    return patch.object(filesystem, "_write_item", write_a_few)


def _train(rank, size, arguments, victim=None):
    from examples import train_distributed

    with killed_while_writing() if rank == victim else nullcontext():
        return train_distributed.train(train_distributed.parse_arguments(arguments))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def unbroken(ranks):
    """The losses of 2 ranks that never stop."""
    return ranks.run(2, _train, options(STEPS))[0]


def test_saved_by_four_ranks_resumes_on_two(ranks, unbroken, tmp_path):
    before = ranks.run(4, _train, options(2, tmp_path))[0]
    after = ranks.run(2, _train, options(STEPS, tmp_path))[0]
    assert list(after) == [3, 4] and before | after == pytest.approx(unbroken, abs=ROUNDING)
    assert unbroken[STEPS] < unbroken[1] - 0.3
    assert names(tmp_path) == ["step-4"]


def test_a_batch_that_the_ranks_cannot_share_is_refused(ranks):
    for succeeded, error in ranks.attempt(2, _train, ["--batch-size=3"]):
        assert not succeeded and "2 ranks can share equally, but got 3" in error


def test_a_rank_killed_while_saving_leaves_the_previous_checkpoint(ranks, unbroken, tmp_path):
    ranks.run(2, _train, options(2, tmp_path))
    *others, victim = ranks.attempt(4, _train, options(3, tmp_path), 3, timeout=30)
    assert victim == (False, DIED)
    assert all(not succeeded and "a peer has exited" in error for succeeded, error in others), others
    assert names(tmp_path) == ["step-2", "step-unfinished"] and "__3_0.distcp" in names(tmp_path / "step-unfinished")

    assert ranks.run(2, _train, options(STEPS, tmp_path))[0] == {step: unbroken[step] for step in (3, 4)}
    assert names(tmp_path) == ["step-4"] and names(tmp_path / "step-4") == [".metadata", "__0_0.distcp", "__1_0.distcp"]


def test_torchrun(unbroken, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {name: value for name, value in os.environ.items() if not re.match("TORCH_NPU_(?!ENGINE)", name)}
    done = subprocess.run(
        [*torchrun, EXAMPLE, *options(STEPS, tmp_path)],
        env=environment | {"TORCH_NPU_CHECK": "error", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert re.findall(r"loss (\S+)", done.stdout) == [f"{loss:.3f}" for loss in unbroken.values()]
    assert names(tmp_path) == ["step-4"]
