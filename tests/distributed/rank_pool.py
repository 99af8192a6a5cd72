"""Processes that run one function as the ranks of an hccl job. Starting takes seconds, so tests share them."""

import multiprocessing
import os
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from engine_checks import SIMULATED

from torch_npu import check
from torch_npu._engines import cuda

MOST = 4
DIED = "the process died"


def _simulate_nccl():
    """The simulator has two GPUs, so two ranks are linked and more share them."""
    from _simulated_gpu import Nccl

    cuda._uuid = lambda gpu: bytes([gpu])
    cuda._nccl = lambda *group: Nccl(cuda.connect(*group))


def _serve(rank, pipe):
    if SIMULATED:
        _simulate_nccl()
    os.environ["TORCH_NPU_DEVICE_COUNT"] = str(MOST)
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    warnings.simplefilter("ignore", check.CheckWarning)
    pipe.send("ready")
    while True:
        try:
            function, arguments, size, store, mode, seconds = pipe.recv()
        except EOFError:
            return
        try:
            with check.mode(mode):
                check.clear()
                torch.manual_seed(0)
                dist.init_process_group("hccl", f"file://{store}", timedelta(seconds=seconds), size, rank)
                outcome = True, function(rank, size, *arguments)
        except BaseException:
            outcome = False, traceback.format_exc()
        finally:
            torch.npu.config.allow_internal_format = False
            if dist.is_initialized():
                dist.destroy_process_group()
        pipe.send(outcome)


class RankPool:
    def __init__(self, folder):
        self._folder, self._jobs, self._workers = folder, 0, {}

    def run(self, size, function, *arguments, **options):
        """The results of `function(rank, size, *arguments)`, a module's own function that returns no tensors."""
        outcomes = self.attempt(size, function, *arguments, **options)
        failures = [f"rank {rank}: {value}" for rank, (succeeded, value) in enumerate(outcomes) if not succeeded]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]

    def attempt(self, size, function, *arguments, mode="error", timeout=120):
        """Whether each rank succeeded, with its result or its traceback. `timeout` is the process group's."""
        self._jobs += 1
        fresh = [rank for rank in range(size) if rank not in self._workers]
        for rank in fresh:
            self._start(rank)
        for rank in fresh:
            self._workers[rank][1].recv()
        for rank in range(size):
            self._workers[rank][1].send((function, arguments, size, self._folder / f"{self._jobs}", mode, timeout))
        deadline = time.monotonic() + timeout + 120
        return [self._outcome(rank, deadline) for rank in range(size)]

    def close(self):
        for rank in list(self._workers):
            self._stop(rank)

    def _start(self, rank):
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(rank, theirs), daemon=True)
        process.start()
        theirs.close()
        self._workers[rank] = process, ours

    def _stop(self, rank):
        process, pipe = self._workers.pop(rank)
        pipe.close()
        process.kill()
        process.join()

    def _outcome(self, rank, deadline):
        pipe = self._workers[rank][1]
        try:
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                return pipe.recv()
            failure = "the process hung"
        except EOFError:
            failure = DIED
        self._stop(rank)
        return False, failure
