import pytest
import torch
import torch.distributed as dist

from torch_npu.testing.common_distributed import init_pg, with_comms


def test_with_comms_runs_a_method_in_an_hccl_group(tmp_path):
    seen = []

    class Case:
        world_size, rank, file_name = 1, 0, tmp_path / "store"
        destroy_pg = staticmethod(dist.destroy_process_group)

        @with_comms
        def test(self, value):
            dist.all_gather_into_tensor(gathered := torch.empty(1, device="npu"), torch.tensor([value]).npu())
            seen.append((dist.get_backend(), gathered.item()))

    Case().test(2.5)
    assert seen == [("hccl", 2.5)] and not dist.is_initialized()


@pytest.mark.parametrize(("backend", "size", "message"), [("mpi", 1, "hccl or gloo"), ("hccl", 3, "at least 3")])
def test_init_pg_refuses(backend, size, message):
    with pytest.raises(RuntimeError, match=message):
        init_pg(backend, size)
