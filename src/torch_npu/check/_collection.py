"""Gathers the findings of a program's processes, each of which leaves a file in one folder."""

import atexit
import contextlib
import dataclasses
import json
import os
import threading
import uuid
from pathlib import Path

from torch_npu import _C
from torch_npu.check._findings import Finding, findings, merged

FOLDER_VARIABLE = "_TORCH_NPU_FINDINGS"
_FOLDER = os.environ.get(FOLDER_VARIABLE)
_NAME = uuid.uuid4().hex
_saving = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Memory:
    """The most that one process had allocated on a device."""

    device: int
    chip: str
    peak_bytes: int
    capacity_bytes: int


def is_collecting() -> bool:
    return _FOLDER is not None


def _memory() -> list[Memory]:
    if not _C._is_initialized():
        return []
    chip = _C._chip()
    peaks = enumerate(map(_C._highest_allocated, range(_C._npu_getDeviceCount())))
    return [Memory(index, chip.name, peak, chip.memory_bytes) for index, peak in peaks if peak]


def save() -> None:
    # A fork of a running device has only its parent's findings.
    if _FOLDER is None or _C._is_in_bad_fork():
        return
    # The folder is gone if this process has outlived the program.
    with _saving, contextlib.suppress(FileNotFoundError):
        state = {"findings": findings(), "memory": _memory()}
        draft = Path(_FOLDER, f"{_NAME}-{os.getpid()}.draft")
        draft.write_text(json.dumps(state, default=dataclasses.asdict))
        draft.replace(draft.with_suffix(".json"))


def save_at_exit() -> None:
    atexit.register(save)


def gather(folder: Path) -> tuple[list[Finding], list[Memory]]:
    states = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    used = sorted((Memory(**each) for state in states for each in state["memory"]), key=lambda each: each.peak_bytes)
    highest = {each.device: each for each in used}
    found = merged(Finding(**each) for state in states for each in state["findings"])
    return found, [highest[device] for device in sorted(highest)]
