"""Support for tests that need several devices."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_npu import npu
from torch_npu.testing._skips import skipIfUnsupportMultiNPU

__all__ = ["TEST_SKIPS", "TestSkip", "init_pg", "skipIfUnsupportMultiNPU", "with_comms"]


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {f"multi-npu-{count}": TestSkip(75, f"Need at least {count} ASCEND devices") for count in range(1, 9)}
TEST_SKIPS["multi-npu"] = TestSkip(75, "There are too few npu devices")
TEST_SKIPS["hccl"] = TestSkip(76, "The hccl backend is missing")
TEST_SKIPS["known_issues"] = TestSkip(77, "The test has a known issue")


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """Joins a group whose ranks meet in a file. With hccl, each takes the device of its own number."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"init_pg: expected the backend hccl or gloo, but got {backend!r}")
    if backend == "hccl":
        if npu.device_count() < world_size:
            raise RuntimeError(f"Need at least {world_size} ASCEND devices, but there are {npu.device_count()}")
        npu.set_device(rank)
    dist.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: Callable[..., object]) -> Callable[..., None]:
    """Runs a method of one of PyTorch's multi-process test cases in a group, on Gloo if there are too few devices."""
    if not callable(func):
        raise RuntimeError(f"with_comms: expected a test function, but got {func!r}")

    @functools.wraps(func)
    def in_a_group(case: Any, *arguments: object, **keywords: object) -> None:
        init_pg("hccl" if npu.device_count() >= case.world_size else "gloo", case.world_size, case.rank, case.file_name)
        npu.manual_seed(0)
        func(case, *arguments, **keywords)
        case.destroy_pg()

    return in_a_group


@contextlib.contextmanager
def _dynamo_dist_per_rank_init(rank: int, world_size: int, init_pg_: bool = True) -> Iterator[None]:
    def forget_compilations() -> None:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()

    npu.set_device(rank)
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="6789")
    with contextlib.ExitStack() as undo:
        if init_pg_:
            dist.init_process_group("hccl", rank=rank, world_size=world_size)
            undo.callback(dist.destroy_process_group)
        forget_compilations()
        undo.callback(forget_compilations)
        yield
