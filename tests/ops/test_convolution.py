import pytest
import torch
from op_checks import HALF_TYPES, arrange, assert_rounded, each_dtype, each_layout, normal, rejected_by, wide

pytestmark = pytest.mark.usefixtures("widened_products")
each_half = each_dtype(dtypes=HALF_TYPES)
rounds_once = pytest.mark.cpu_engine("on CUDA, PyTorch adds the bias to a half result that it has already rounded")
winograd = pytest.mark.cpu_engine("a CPU kernel")


def convolve(x, weight, bias, stride=1, padding=0, dilation=1, transposed=False, groups=1):
    rank = x.dim() - 2
    return torch.convolution(
        x, weight, bias, [stride] * rank, [padding] * rank, [dilation] * rank, transposed, [0] * rank, groups
    )


def with_gradients(tensors, grad, options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = convolve(*leaves, **options)
    return [y, *torch.autograd.grad(y, leaves, grad)]


def assert_convolution(x_shape, weight_shape, dtype, layout="contiguous", **options):
    """Checks the result and the three gradients. Sums of absolute values, and of ones, bound the errors."""
    channels = weight_shape[1] * options.get("groups", 1) if options.get("transposed") else weight_shape[0]
    tensors = [arrange(normal(shape, dtype), layout) for shape in (x_shape, weight_shape, (channels,))]
    grad = arrange(normal(convolve(*(each.to("meta") for each in tensors), **options).shape, dtype), layout)
    exact = with_gradients(map(wide, tensors), wide(grad), options)
    magnitudes = with_gradients([wide(each).abs() for each in tensors], wide(grad).abs(), options)
    terms = with_gradients([torch.ones_like(wide(each)) for each in tensors], torch.ones_like(wide(grad)), options)
    results = with_gradients(tensors, grad, options)
    for actual, expected, magnitude, count in zip(results, exact, magnitudes, terms, strict=True):
        # The error of a running sum grows with the root of its length.
        assert_rounded(actual, expected.detach(), dtype, magnitude=magnitude.detach(), ulps=1 + count.detach().sqrt())


@rounds_once
@each_half
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((2, 6, 31), (6, 6, 3), {"stride": 2, "padding": 1}),
        ((2, 6, 9, 11), (6, 6, 3, 2), {"dilation": 2}),
        ((1, 6, 9, 8), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        ((2, 6, 4, 5, 6), (6, 3, 2, 3, 1), {"groups": 2}),
        ((0, 6, 5, 5), (6, 6, 3, 3), {}),
    ],
    ids=["1d", "dilated", "depthwise", "3d", "empty"],
)
def test_half_types_round_once(x_shape, weight_shape, options, transposed, dtype):
    assert_convolution(x_shape, weight_shape, dtype, transposed=transposed, **options)


@rounds_once
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_weights_of_several_panels(groups, transposed):
    weight_shape = (690, 690 // groups, 5 * groups)
    assert_convolution((1, 690, 5 * groups + 1), weight_shape, torch.float16, transposed=transposed, groups=groups)


@each_layout
@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=rounds_once), torch.float32], ids=str)
def test_strided_arguments(dtype, layout):
    assert_convolution((2, 5, 6, 7), (4, 5, 3, 3), dtype, layout, padding=1)


@each_dtype()
def test_no_input_channels_give_the_bias_a_zero_gradient(dtype):
    shapes = [(2, 0, 15), (8, 0, 2), (8,)]
    tensors = [normal(shape, dtype).npu() for shape in shapes]
    _, *gradients = with_gradients(tensors, torch.ones_like(convolve(*tensors)), {})
    assert [gradient.shape for gradient in gradients] == shapes
    assert not gradients[2].any()


@pytest.mark.parametrize("channels", [4, 1500])
def test_bad_shapes_are_refused(channels):
    def ones(*shape):
        return torch.ones(shape, dtype=torch.float16, device="npu")

    weight = ones(channels, channels, 1)
    with rejected_by("channels"):
        convolve(ones(1, channels + 1, 3), weight, None)
    with rejected_by("bias"):
        convolve(ones(1, channels, 3), weight, ones(channels + 1))
    with rejected_by("groups"):
        convolve(ones(1, channels, 3), weight, None, groups=0)


@winograd
@each_dtype(dtypes=[torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("x_shape", "outputs", "padding"),
    [((3, 64, 14, 14), 64, 1), ((3, 65, 9, 37), 83, 0), ((1, 70, 41, 13), 67, 2), ((2, 64, 41, 42), 64, 1)],
    ids=str,
)
def test_winograd(x_shape, outputs, padding, dtype):
    assert_convolution(x_shape, (outputs, x_shape[1], 3, 3), dtype, padding=padding)


@winograd
@each_layout
def test_winograd_on_strided_arguments(layout):
    assert_convolution((2, 129, 17, 16), (130, 129, 3, 3), torch.float32, layout, padding=1)


def test_winograd_keeps_the_memory_format_and_the_reach_of_a_nan():
    x, weight = normal((2, 128, 20, 20)), normal((128, 128, 3, 3))
    x[0, 3, 7, 10] = x[1, 0, 19, 0] = torch.nan
    for memory_format in (torch.contiguous_format, torch.channels_last):
        y = convolve(x.npu().contiguous(memory_format=memory_format), weight.npu(), None, padding=1)
        assert y.is_contiguous(memory_format=memory_format)
        assert torch.equal(y.isnan().cpu(), convolve(x, weight, None, padding=1).isnan())
