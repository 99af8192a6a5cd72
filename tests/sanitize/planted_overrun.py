"""Shows that `make sanitize` can fail. Only that target collects this file."""

import subprocess
import sys

import pytest

# The storage claims more elements than were allocated, so a correct kernel runs off the block's end.
PROGRAM = """
import sys, torch, torch_npu
allocated, claimed = map(int, sys.argv[1:])
owner = torch.zeros(allocated, device="npu")
storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), owner.device, 4 * claimed)
torch.nn.functional.logsigmoid(owner.new_empty(0).set_(storage))
"""


def run(allocated, claimed):
    return subprocess.run([sys.executable, "-c", PROGRAM, str(allocated), str(claimed)], capture_output=True, text=True)


@pytest.mark.parametrize("allocated", [100, 128])
def test_one_element_too_many_is_caught(allocated):
    done = run(allocated, allocated + 1)
    assert done.returncode != 0
    assert "ERROR: AddressSanitizer" in done.stderr
    assert "log_sigmoid.cpp" in done.stderr


def test_the_same_program_is_clean_within_bounds():
    done = run(100, 100)
    assert done.returncode == 0, done.stderr
