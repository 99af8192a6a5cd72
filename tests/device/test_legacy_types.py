import pickle

import numpy as np
import pytest
import torch

PREFIXES = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


@pytest.mark.parametrize("prefix", PREFIXES)
def test_typed_tensors_mirror_the_cpus(prefix):
    ours, theirs = getattr(torch.npu, f"{prefix}Tensor"), getattr(torch, f"{prefix}Tensor")
    made, expected = ours([[1, 0, 3]]), theirs([[1, 0, 3]])
    assert type(made) is torch.Tensor and made.is_npu and ours.dtype == made.dtype
    torch.testing.assert_close(made.cpu(), expected)
    assert made.type() == f"torch.npu.{ours.__name__}" and pickle.loads(pickle.dumps(ours)) is ours
    assert isinstance(made, ours) and not isinstance(made, theirs)
    assert not isinstance(expected, ours) and not isinstance(1, ours)
    for target in (ours, made.type()):
        assert isinstance(expected.type(target), ours)
    assert isinstance(made.type(theirs), theirs)


def test_constructor_forms():
    make = torch.npu.FloatTensor
    assert (make().shape, make(2, 3).shape, make(torch.Size([4])).shape) == ((0,), (2, 3), (4,))
    assert make(np.arange(3.0)).tolist() == [0, 1, 2]
    assert make(2, device="npu:1").device.index == 1
    with torch.npu.device(1):
        source = make([1, 2])
    assert source.device.index == 1 and not isinstance(source, torch.npu.HalfTensor)
    with pytest.raises(RuntimeError, match="device type"):
        make(2, device="cpu")


@pytest.mark.parametrize("prefix", PREFIXES)
def test_typed_storages(prefix):
    ours, theirs = getattr(torch.npu, f"{prefix}Storage"), getattr(torch, f"{prefix}Storage")
    storage = ours([1, 0, 1])
    assert storage.device.type == "npu" and storage.dtype == theirs.dtype and storage.tolist() == [1, 0, 1]
    assert isinstance(storage, ours) and not isinstance(storage, theirs) and not isinstance(storage.cpu(), ours)
    assert torch.is_storage(storage) and storage.type() == f"torch_npu.npu.{prefix}Storage"
