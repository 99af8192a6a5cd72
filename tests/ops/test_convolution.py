import pytest
import torch
from op_checks import HALF_TYPES, arrange, assert_rounded, each_dtype, each_layout, normal, rejected_by, wide

each_half = each_dtype(dtypes=HALF_TYPES)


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
    """Checks the result and the three gradients. The same sums over absolute values bound their rounding errors."""
    channels = weight_shape[1] * options.get("groups", 1) if options.get("transposed") else weight_shape[0]
    tensors = [arrange(normal(shape, dtype), layout) for shape in (x_shape, weight_shape, (channels,))]
    grad = arrange(normal(convolve(*(each.to("meta") for each in tensors), **options).shape, dtype), layout)
    exact = with_gradients(map(wide, tensors), wide(grad), options)
    magnitudes = with_gradients([wide(each).abs() for each in tensors], wide(grad).abs(), options)
    for actual, expected, magnitude in zip(with_gradients(tensors, grad, options), exact, magnitudes, strict=True):
        assert_rounded(actual, expected.detach(), dtype, magnitude=magnitude.detach(), ulps=8)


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


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_weights_of_several_panels(groups, transposed):
    weight_shape = (690, 690 // groups, 5 * groups)
    assert_convolution((1, 690, 5 * groups + 1), weight_shape, torch.float16, transposed=transposed, groups=groups)


@each_layout
def test_strided_arguments(layout):
    assert_convolution((2, 5, 6, 7), (4, 5, 3, 3), torch.float16, layout, padding=1)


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
