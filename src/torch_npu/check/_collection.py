"""Gathers the findings and the memory of a program's processes, each of which leaves a file in one folder."""

import atexit
import contextlib
import dataclasses
import multiprocessing.util
import os
import pickle
import sys
import threading
import uuid
from pathlib import Path

import torch

from torch_npu import _C
from torch_npu.check import _memory
from torch_npu.check._findings import Finding, findings, merged

FOLDER_VARIABLE = "_TORCH_NPU_FINDINGS"
_FOLDER = os.environ.get(FOLDER_VARIABLE)
_NAME = uuid.uuid4().hex
_saving = threading.RLock()  # a collection of garbage during a save may run an operator that has a finding
_uncaught: list[str] = []


@dataclasses.dataclass(frozen=True)
class Record:
    """Of one process, or of all."""

    findings: list[Finding]
    memory: list[_memory.Memory]
    engines: set[str]
    is_complete: bool  # False if it ends at a finding, because the process was killed


def is_collecting() -> bool:
    return _FOLDER is not None


def save(*, is_complete: bool = False) -> None:
    # A fork of a running device has only its parent's findings.
    if _FOLDER is None or _C._is_in_bad_fork():
        return
    # The folder is gone if this process has outlived the program.
    with _saving, contextlib.suppress(FileNotFoundError):
        if _C._is_initialized():
            record = Record(findings(), _memory.of_this_process("".join(_uncaught)), {_C._engine()}, is_complete)
        else:
            record = Record(findings(), [], set(), is_complete)
        draft = Path(_FOLDER, f"{_NAME}-{os.getpid()}.draft")
        draft.write_bytes(pickle.dumps(record))
        draft.replace(draft.with_suffix(".record"))


def _note_uncaught(error: BaseException | None) -> None:
    """Libraries raise errors of their own from ours."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, torch.OutOfMemoryError):
            _uncaught.append(str(error))
        error = error.__cause__ or error.__context__


def _finish() -> None:
    _note_uncaught(getattr(sys, "last_value", None))
    save(is_complete=True)


def _finish_fork() -> None:
    if _C._is_initialized():
        _note_uncaught(sys.exc_info()[1])
        save(is_complete=True)


def start() -> None:
    """Before the device does."""
    _C._start_memory_profile()
    atexit.register(_finish)
    # A forked child of multiprocessing leaves through os._exit, and runs only that package's finalizers.
    multiprocessing.util.register_after_fork(
        _finish_fork, lambda finish: multiprocessing.util.Finalize(None, finish, exitpriority=0)
    )
    show_error = threading.excepthook

    def on_error_in_thread(arguments: threading.ExceptHookArgs) -> None:
        _note_uncaught(arguments.exc_value)
        show_error(arguments)

    threading.excepthook = on_error_in_thread


def gather(folder: Path) -> Record:
    """For each device, the memory is that of the process that fared worst. Only this user can write to the folder."""
    records: list[Record] = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.record"))]
    used = sorted((each for record in records for each in record.memory), key=lambda each: each.severity)
    worst = {each.device: each for each in used}
    return Record(
        findings=merged(each for record in records for each in record.findings),
        memory=[worst[device] for device in sorted(worst)],
        engines={engine for record in records for engine in record.engines},
        is_complete=all(record.is_complete for record in records),
    )
