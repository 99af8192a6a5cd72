import copy
import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_npu
from torch_npu import Format, get_npu_format, npu_format_cast

SHAPES = {
    Format.NC1HWC0: (2, 19, 3, 2),
    Format.FRACTAL_Z: (18, 19, 3, 2),
    Format.FRACTAL_NZ: (2, 3, 19, 35),
    Format.NDC1HWC0: (2, 19, 2, 3, 2),
    Format.FRACTAL_Z_3D: (18, 19, 2, 3, 2),
}
private_formats = pytest.mark.parametrize("fmt", SHAPES, ids=str)


@pytest.fixture(autouse=True)
def _allow_internal_format():
    torch.npu.config.allow_internal_format = True


def blocks(size, block=16):
    return -(-size // block)


def expected_storage(fmt, values):
    """Places each element by the format's index formula."""
    index, shape = np.indices(values.shape), values.shape
    if fmt == Format.FRACTAL_NZ:
        *batch, i, j = index
        b = 32 if values.itemsize == 1 else 16
        size = (*shape[:-2], blocks(shape[-1], b), blocks(shape[-2]), 16, b)
        position = (*batch, j // b, i // 16, i % 16, j % b)
    else:
        # The 2-D formats are the 3-D ones with a depth of one.
        n, c, d, h, w = index if values.ndim == 5 else (*index[:2], 0, *index[2:])
        N, C, D, H, W = shape if values.ndim == 5 else (*shape[:2], 1, *shape[2:])
        if fmt in (Format.NC1HWC0, Format.NDC1HWC0):
            size, position = (N, D, blocks(C), H, W, 16), (n, d, c // 16, h, w, c % 16)
        else:
            size = (D * blocks(C) * H * W, blocks(N), 16, 16)
            position = (((d * blocks(C) + c // 16) * H + h) * W + w, n // 16, n % 16, c % 16)
    storage = np.zeros(size, values.dtype)
    storage[position] = values
    return storage


def raw_bytes(tensor):
    """Through a storage that knows nothing of the format."""
    storage = tensor.untyped_storage()
    bare = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0, dtype=torch.uint8).set_(bare).cpu().numpy().tobytes()


@private_formats
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64, torch.complex128])
def test_physical_layout(fmt, dtype):
    rng = random.Random(0)
    sizes = [1, 2, 3, 15, 16, 17, 32, 33]
    for shape in [SHAPES[fmt]] + [
        [rng.choice(sizes[: 8 if i < 2 else 5]) for i in range(len(SHAPES[fmt]))] for _ in range(4)
    ]:
        host = torch.randint(1, 100, shape).to(dtype)
        cast = npu_format_cast(host.npu(), fmt)
        expected = expected_storage(fmt, host.numpy())
        assert get_npu_format(cast) is fmt and torch_npu.get_storage_size(cast) == expected.size
        assert raw_bytes(cast) == expected.tobytes()
        assert torch.equal(cast.cpu(), host)
        assert raw_bytes(npu_format_cast(cast, Format.ND)) == host.numpy().tobytes()


@pytest.mark.parametrize(
    ("shape", "asked", "default", "allowed", "stored"),
    [
        ((6, 4), 0, 0, 0, 24),
        ((2, 4, 5), 3, 2, 3, 4 * 5 * 16),
        ((20,), 3, 2, 3, 32),
        ((1, 2, 3, 3), 4, 0, 4, 9 * 256),
        ((10, 3, 5, 3), 29, 0, 29, 30 * 256),
        ((7,), 29, 2, 2, 7),
        ((), 3, 2, 2, 1),
        ((0, 5), 29, 2, 29, 0),
        ((1, 2, 3, 4, 5), 32, 30, 32, 60 * 16),
    ],
)
@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
def test_rank_rules_and_the_flag(shape, asked, default, allowed, stored):
    host = torch.randn(shape)
    cast = npu_format_cast(host.npu(), asked)
    assert (get_npu_format(cast), torch_npu.get_storage_size(cast)) == (allowed, stored)
    torch.npu.config.allow_internal_format = False
    downgraded = npu_format_cast(host.npu(), asked)
    assert get_npu_format(downgraded) == default
    assert torch.equal(cast.cpu(), host) and torch.equal(downgraded.cpu(), host)


def test_the_flag_is_off_by_default_and_warns_once(run_python):
    program = """
        import warnings, torch, torch_npu
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            casts = [torch_npu.npu_format_cast(torch.ones(2, 2).npu(), 29) for _ in range(2)]
        print(torch_npu.get_npu_format(casts[1]), *(str(w.message)[:41] for w in caught))
    """
    assert run_python(program) == "ND Cannot create tensor with internal format"


def test_fresh_tensors_and_results_are_labelled_by_rank():
    for rank, expected in enumerate([2, 2, 2, 2, 0, 30, 2]):
        x = torch.ones((2,) * rank, device="npu")
        grown = torch.neg(x, out=torch.empty(0, device="npu"))
        assert [get_npu_format(t) for t in (x, x + 1, x.flatten(), grown)] == [expected] * 4


def test_a_cast_between_base_formats_relabels_the_input():
    x = torch.ones(2, 2, device="npu")
    assert npu_format_cast(x, Format.NHWC) is x and get_npu_format(x) == Format.NHWC


@private_formats
@pytest.mark.parametrize(
    "act",
    [
        lambda x: x.exp() + x,
        lambda x: x.transpose(0, -1)[1:, ::2].sum(1),
        lambda x: x.view(-1)[5:77].clone(),
        lambda x: x.view(torch.int16)[1] + 0,
        lambda x: torch.cat([x, x[:1]]),
        lambda x: x.mul_(2),
        lambda x: x[1, 1:].fill_(3),
        lambda x: x[0].copy_(x[1]),
        lambda x: x.masked_fill_(x > 0, 7),
        lambda x: torch.neg(x + 1, out=x),
        lambda x: x.transpose_(0, 1).add_(1),
        lambda x: F.logsigmoid(x),
        lambda x: x.resize_(x.numel() + 3)[-3:].fill_(1),
        lambda x: x.resize_(x.numel() * 100).flatten()[x.numel() // 100 :].zero_(),
        lambda x: x.resize_(5),
        lambda x: copy.deepcopy(x),
    ],
)
def test_operators_views_and_writes_give_the_dense_result(fmt, act):
    host = torch.randn(SHAPES[fmt])
    dense, blocked = host.npu(), npu_format_cast(host.npu(), fmt)
    assert torch.equal(act(blocked), act(dense))
    assert torch.equal(blocked, dense)


@private_formats
def test_writes_views_and_clones_keep_the_format(fmt):
    host = torch.randn(SHAPES[fmt])
    x = npu_format_cast(torch.zeros_like(host).npu(), fmt)
    view = x[1]
    x.copy_(host)
    view.add_(1)
    host[1] += 1
    assert get_npu_format(x) == get_npu_format(view) == get_npu_format(x.clone()) == fmt
    assert raw_bytes(x) == raw_bytes(x.clone()) == expected_storage(fmt, host.numpy()).tobytes()


def test_casting_views_and_tensors_with_unusual_storage():
    host = torch.randn(6, 20)
    for view in (
        lambda x: x[2:, 3::2].t(),
        lambda x: x.t() + 1,
        lambda x: x.view(torch.uint8),
        lambda x: x[:1].expand(4, 20),
    ):
        cast = npu_format_cast(view(host.npu()), Format.FRACTAL_NZ)
        assert get_npu_format(cast) == Format.FRACTAL_NZ and torch.equal(cast.cpu(), view(host))


def test_running_statistics_in_a_private_format_are_updated():
    host = torch.nn.BatchNorm2d(3)
    device = copy.deepcopy(host).npu()
    torch_npu.npu_format_cast_(device.running_mean, Format.NC1HWC0)
    x = torch.randn(4, 3, 2, 2)
    host(x), device(x.npu())
    assert get_npu_format(device.running_mean) == Format.NC1HWC0
    torch.testing.assert_close(device.running_mean.cpu(), host.running_mean)


def test_in_place_and_tensor_overloads():
    host = torch.randn(3, 20)
    x = torch.nn.Parameter(host.npu())
    assert torch_npu.npu_format_cast_(x, 29) is x and get_npu_format(x) == 29 and x.is_leaf
    assert get_npu_format(npu_format_cast(host.npu(), x)) == 29
    target = torch_npu.npu_format_cast_(torch.empty_like(x), x)
    assert get_npu_format(target) == Format.ND and torch.equal(target.cpu(), host)


def test_gradients_pass_through():
    x = torch.randn(3, 4, device="npu", requires_grad=True)
    npu_format_cast(npu_format_cast(x, 29), 2).square().sum().backward()
    assert torch.equal(x.grad, 2 * x)


def test_empty_with_format_ignores_the_flag():
    torch.npu.config.allow_internal_format = False
    x = torch_npu.empty_with_format((3, 5), dtype=torch.half, device="npu:1", acl_format=29)
    assert (x.shape, x.dtype, x.device.index, get_npu_format(x)) == ((3, 5), torch.half, 1, 29)
    assert raw_bytes(x.fill_(1)) == expected_storage(Format.FRACTAL_NZ, np.ones((3, 5), np.float16)).tobytes()
    assert get_npu_format(torch_npu.empty_with_format((1, 2, 3, 4), device="npu")) == Format.NCHW


def test_saving_and_resizing_the_storage_keep_the_values():
    host = torch.randn(3, 20)
    x = npu_format_cast(host.npu(), 29)
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert torch.equal(torch.load(file, map_location="cpu"), host)
    x.untyped_storage().resize_(4 * host.numel())
    assert get_npu_format(x) == Format.ND and torch.equal(x.cpu(), host)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: npu_format_cast(x, 99), "unknown format type"),
        (lambda x: npu_format_cast(x, 256 + 29), "unknown format type"),
        (lambda x: torch_npu.npu_format_cast_(x, Format.UNDEFINED), "unknown format type"),
        (lambda x: npu_format_cast(x, Format.FRACTAL_NZ_C0_16), "not implemented"),
        (lambda x: npu_format_cast(x, Format.NDC1HWC0), "cannot convert to"),
        (lambda x: npu_format_cast(npu_format_cast(x, 29), 3), "unsupported cast from"),
        (lambda x: npu_format_cast(x, 29, customize_dtype=3), "customize_dtype"),
        (lambda x: npu_format_cast(x.cpu(), 29), "Expected NPU tensor"),
        (lambda x: get_npu_format(x.cpu()), "Expected NPU tensor"),
        (lambda x: torch_npu.empty_with_format((2, -1), device="npu"), "negative"),
        (lambda x: torch_npu.empty_with_format((2, 2), device="npu", acl_format=1), "cannot convert to"),
        (lambda x: torch_npu.empty_with_format((1 << 40, 1 << 40), device="npu", acl_format=29), "overflow"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 3, device="npu"))
