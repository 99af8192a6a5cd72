"""The peers of the CUDA engine: stock PyTorch on the same GPU, in a process that has no npu device.

PyTorch's autograd serves one accelerator a process. This one builds each case from the same seed, on the host, and then
moves its tensors to the GPU.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode

from benchmarks import harness
from benchmarks.harness import Call, Case, Peer, Result

# The tests' simulated GPU exists only beside npu, in a build of PyTorch that has no other.
DEVICE = "cuda" if torch.version.cuda else "cpu"


@dataclass(frozen=True, eq=False)
class _RemoteCall:
    ask: Callable[..., Any]
    peer: Peer
    number: int

    def __call__(self) -> Result:
        result: Result = self.ask("result", self.peer, self.number)
        return result

    def seconds_per_call(self, count: int) -> float:
        return float(self.ask("seconds_per_call", self.peer, self.number, count))


class NativePeers:
    def __init__(self) -> None:
        environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        command = [sys.executable, "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def describe(self) -> str:
        return str(self._ask("describe"))

    def __call__(self, case: Case) -> dict[Peer, list[Call]]:
        counts: dict[Peer, int] = self._ask("build", case.name)
        return {peer: [_RemoteCall(self._ask, peer, each) for each in range(count)] for peer, count in counts.items()}

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise SystemExit("The process of the native peers has failed.") from None


class _WithoutNpu(TorchFunctionMode):
    """Our own side of a case is built too, and never run."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def replace(value: object) -> object:
            return "meta" if isinstance(value, str) and value == "npu" else value

        return function(*map(replace, args), **{name: replace(value) for name, value in (kwargs or {}).items()})


def _host_tensors() -> dict[int, torch.Tensor]:
    kinds = (torch.Tensor, torch.nn.Parameter)
    return {id(each): each for each in gc.get_objects() if type(each) in kinds and each.is_cpu}


class _Server:
    def __init__(self, cases: list[Case]) -> None:
        self._cases = {case.name: case for case in cases}
        self._peers: dict[Peer, list[Call]] = {}

    def describe(self) -> str:
        return torch.cuda.get_device_name() if DEVICE == "cuda" else "a simulated GPU, with peers on the CPU"

    def build(self, name: str) -> dict[Peer, int]:
        self._peers = {}
        gc.collect()
        torch.cuda.empty_cache()
        older = _host_tensors()
        with _WithoutNpu():
            peers = harness.build(self._cases[name]).peers
        self._peers = {peer: calls for peer, calls in peers.items() if peer is not Peer.ONNX}
        for key, tensor in _host_tensors().items():
            if key not in older:
                tensor.data = tensor.data.to(DEVICE)
        return {peer: len(calls) for peer, calls in self._peers.items()}

    def result(self, peer: Peer, number: int) -> list[torch.Tensor]:
        return harness.on_host(self._peers[peer][number]())

    def seconds_per_call(self, peer: Peer, number: int, count: int) -> float:
        return harness.seconds_per_call(self._peers[peer][number], count, torch.get_device_module(DEVICE).synchronize)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys(["torch_npu", "torch_npu.contrib", "torch_npu.contrib.module"], MagicMock()))
    from benchmarks.__main__ import CASES, GPU_CASES

    # As on npu, fp32 is fp32.
    torch.backends.cudnn.allow_tf32 = False
    server = _Server(CASES + GPU_CASES)
    while True:
        try:
            method, *arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(getattr(server, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
