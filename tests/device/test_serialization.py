import copy
import io
import pickle
from collections import OrderedDict

import pytest
import safetensors.torch
import torch

import torch_npu
from torch_npu import Format
from torch_npu.utils.storage import _rebuild_npu_tensor

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")

SHAPES = {
    Format.ND: (2, 3, 4, 5),
    Format.NHWC: (2, 3, 4, 5),
    Format.FRACTAL_NZ: (2, 17, 5),
    Format.NC1HWC0: (2, 16, 3, 1),
    Format.FRACTAL_Z: (3, 18, 2, 2),
    Format.NDC1HWC0: (1, 3, 2, 2, 2),
    Format.FRACTAL_Z_3D: (2, 3, 1, 2, 2),
}


@pytest.fixture(autouse=True)
def _private_formats():
    torch.npu.config.allow_internal_format = True


def in_format(format, dtype=torch.float16):
    host = torch.randn(SHAPES[format]).mul(40).to(dtype)
    return host, torch_npu.npu_format_cast(host.npu(1), format)


def save_and_load(value, zip=True, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zip)
    return torch.load(io.BytesIO(file.getvalue()), **options)


class Reduces:
    """Pickles as the given call, which is how the chip's files are made here."""

    def __init__(self, *call):
        self.call = call

    def __reduce_ex__(self, protocol):
        return self.call


def as_the_chip_saves(host, view, format, sizes=None):
    """The chip writes the dense elements with no padding."""
    text = "".join(f"{size}/" for size in host.shape) if sizes is None else sizes
    keys = [f"base_sizes_/{text}", f"storage_sizes_/{text}", f"npu_format_/{format}", "origin_format_/ND"]
    geometry = view.storage_offset(), tuple(view.shape), view.stride()
    arguments = host.npu().storage(), *geometry, False, OrderedDict(), dict.fromkeys(keys, True)
    return Reduces(torch._utils._rebuild_tensor_v2, arguments)


@pytest.mark.parametrize("copier", [save_and_load, copy.deepcopy])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.uint32])
@pytest.mark.parametrize("format", SHAPES)
def test_formats_and_sharing_survive(copier, dtype, format):
    host, x = in_format(format, dtype)
    row, whole = copier([x[-1].mT, x])
    assert whole.device == x.device and whole.data_ptr() != x.data_ptr()
    assert torch_npu.get_npu_format(whole) == format
    assert torch_npu.get_storage_size(whole) == torch_npu.get_storage_size(x)
    assert torch.equal(whole.cpu(), host) and torch.equal(row.cpu(), host[-1].mT)
    row.zero_()
    assert not whole.cpu()[-1].float().any() and torch.equal(x.cpu(), host)


@pytest.mark.parametrize("format", SHAPES)
def test_pickle_and_the_non_zip_format_keep_the_values(format):
    host, x = in_format(format)
    unpickled = pickle.loads(pickle.dumps(x))
    assert torch_npu.get_npu_format(unpickled) == format
    for loaded in (unpickled, save_and_load(x, zip=False), save_and_load(x, zip=False, map_location="cpu")):
        assert torch.equal(loaded.cpu(), host)


def test_parameters_lazy_bits_and_empty_tensors():
    host, x = in_format(Format.FRACTAL_NZ, torch.complex64)
    weight, conjugate, empty, scalar = save_and_load([torch.nn.Parameter(x), x.conj(), x.new_empty(0, 3), x.sum()])
    assert weight.requires_grad and weight.is_leaf and torch_npu.get_npu_format(weight) == Format.FRACTAL_NZ
    assert torch.equal(conjugate.cpu(), host.conj()) and empty.shape == (0, 3) and scalar == x.sum()


def test_the_keys_are_the_chips():
    _, x = in_format(Format.FRACTAL_NZ)
    assert set(torch._utils.get_tensor_metadata(x[1])) == {
        "npu_format_/FRACTAL_NZ",
        "origin_format_/ND",
        "base_sizes_/2/17/5/",
        "base_strides_/85/5/1/",
        "storage_sizes_/2/17/5/",
    }


@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
@pytest.mark.parametrize("allowed", [True, False])
def test_a_chips_checkpoint_loads(allowed):
    torch.npu.config.allow_internal_format = allowed
    host = torch.randn(17, 5)
    loaded = save_and_load(as_the_chip_saves(host, host[3:].T, "FRACTAL_NZ"), weights_only=True)
    assert torch.equal(loaded.cpu(), host[3:].T)
    expected = (Format.FRACTAL_NZ, 32 * 16) if allowed else (Format.ND, 17 * 5)
    assert (torch_npu.get_npu_format(loaded), torch_npu.get_storage_size(loaded)) == expected


@pytest.mark.parametrize(
    ("format", "sizes"),
    [("FRACTAL_NZ_C0_8", None), ("NDC1HWC0", None), ("", None)]
    + [("FRACTAL_NZ", sizes) for sizes in ["", "85/", "4/4/", "-17/-5/", "x/", "0/5/", f"{1 << 32}/{1 << 32}/"]],
)
def test_metadata_that_does_not_fit_leaves_the_values_dense(format, sizes):
    host = torch.randn(17, 5)
    loaded = save_and_load(as_the_chip_saves(host, host, format, sizes))
    assert torch.equal(loaded.cpu(), host) and torch_npu.get_storage_size(loaded) == 85


@pytest.mark.parametrize(
    ("info", "options", "device", "format"),
    [
        (29, {}, "npu:0", Format.FRACTAL_NZ),
        (True, {}, "npu:0", Format.ND),
        (29, {"map_location": "npu:1"}, "npu:1", Format.FRACTAL_NZ),
        (29, {"map_location": "cpu"}, "cpu", None),
        (29, {"zip": False}, "cpu", None),
        (29, {"zip": False, "map_location": "npu:1"}, "npu:1", Format.ND),
    ],
)
def test_checkpoints_from_before_version_2_1(info, options, device, format):
    host = torch.randn(17, 5)
    old = Reduces(_rebuild_npu_tensor, (host.storage(), 0, (17, 5), (5, 1), True, OrderedDict(), info))
    loaded = save_and_load(old, weights_only=True, **options)
    assert str(loaded.device) == device and loaded.is_leaf and loaded.requires_grad
    assert torch.equal(loaded.cpu(), host) and (format is None or torch_npu.get_npu_format(loaded) == format)


def test_safetensors_and_mmap(tmp_path):
    host, x = in_format(Format.FRACTAL_NZ)
    torch.save(x, tmp_path / "x.pt")
    assert torch.equal(torch.load(tmp_path / "x.pt", mmap=True).cpu(), host)
    safetensors.torch.save_file({"x": x}, tmp_path / "x.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "x.safetensors", device="npu:1")["x"]
    assert loaded.device == x.device and torch.equal(loaded.cpu(), host)


def test_stock_pytorch_reads_our_checkpoints(run_python, tmp_path):
    torch.save([in_format(format) for format in SHAPES], tmp_path / "pairs.pt")
    program = """
        import sys, torch
        pairs = torch.load("pairs.pt", map_location="cpu")
        print("torch_npu" in sys.modules, sum(torch.equal(host, ours) for host, ours in pairs))
    """
    assert run_python(program, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == f"False {len(SHAPES)}"
