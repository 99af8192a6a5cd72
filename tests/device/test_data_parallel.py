import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
@pytest.mark.parametrize("source", ["cpu", "npu"])
@pytest.mark.parametrize(("devices", "batch"), [([0], 5), ([0, 1], 5), ([0, 1], 1)])
def test_training_matches_the_cpu(devices, batch, source):
    host, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(batch, 4)
    parallel = nn.DataParallel(copy.deepcopy(host).npu(), devices)
    expected, actual = host(x), parallel(x.to(source))
    assert actual.device == torch.device("npu:0")
    torch.testing.assert_close(actual.cpu(), expected)
    for y in (expected, actual):
        y.square().sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in parallel.parameters()], [p.grad for p in host.parameters()])


def test_copies_between_devices():
    x = torch.arange(10.0).view(5, 2)
    parts = comm.scatter(x, [1, 0], chunk_sizes=[1, 4])
    assert [(part.device.index, len(part)) for part in parts] == [(1, 1), (0, 4)]
    assert torch.equal(comm.gather(parts, destination="cpu"), x)
    comm.scatter(-x, out=parts)
    assert torch.equal(comm.gather(parts, out=torch.empty(5, 2)), -x)
    copies = comm.broadcast(x, [0, 1])
    comm.broadcast(2 * x, out=copies)
    assert [(each.device.index, each.sum().item()) for each in copies] == [(0, 90), (1, 90)]
    with pytest.raises(RuntimeError, match="broadcast: expected an output of shape"):
        comm.broadcast(x[0], out=copies)
