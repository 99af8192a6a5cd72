"""Starts the program that is to be checked."""

import os
import signal
import subprocess
import sys

from torch_npu import _C

DRY_ENGINE = "meta"
# PyTorch keeps lists of all ranks, so a slip of the finger would only fill the host's memory.
MOST_RANKS = 2**17
_USUAL_NODE = 8


def _devices_of_a_node() -> int:
    has_count = any(os.environ.get(name, "").strip() for name in ("TORCH_NPU_DEVICE_COUNT", "LOCAL_WORLD_SIZE"))
    if not has_count and "ASCEND_RT_VISIBLE_DEVICES" not in os.environ:
        return _USUAL_NODE
    if (count := _C._npu_getDeviceCount()) == 0:
        raise ValueError("--world-size: expected a node to have a device, but the settings leave it none")
    return count


def rank_variables(rank: int, world_size: int) -> dict[str, str]:
    """What torchrun would set, with the nodes filled in order."""
    devices = _devices_of_a_node()
    node, local_rank = divmod(rank, devices)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": min(devices, world_size - node * devices),
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": -(-world_size // devices),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        # Nothing can listen on port 0, so a program with a rendezvous of its own cannot join a real job on this host.
        "MASTER_PORT": 0,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def run(arguments: list[str], settings: dict[str, str]) -> int:
    """The exit status of Python with these arguments, as a shell gives it."""
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | settings) as program:
        # Ctrl-C reaches the program too. Either signal stops it alone, so that there is still a report.
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_terminate = signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        status = program.wait()
    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGTERM, on_terminate)
    return 128 - status if status < 0 else status
