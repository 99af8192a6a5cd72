"""A valid call of each ATen operator that the tables of dtypes and ranks name, made from one tensor.

The tensor is square in its last two dimensions. Where an operator takes any rank, its call keeps the tensor's.
"""

import torch

aten = torch.ops.aten


def mask(x):
    return torch.ones(x.shape, dtype=torch.bool).to(x.device)


def indices(x, *shape):
    return torch.zeros(shape, dtype=torch.int64).to(x.device)


def blank(x, *shape):
    return torch.empty(shape, dtype=x.dtype, device=x.device)


def first(x):
    return indices(x, 1)


def image(x, rank=4):
    return x.view((1,) * (rank - 2) + x.shape)


ARGUMENTS = {
    """abs acos acosh all amax amin aminmax any argmax argmin asin asinh atan atanh bitwise_not ceil celu cos cosh
    elu erf erfc erfinv exp exp2 expm1 floor frac gelu glu hardshrink hardsigmoid hardswish hardtanh histc isneginf
    isposinf leaky_relu linalg_vector_norm log log10 log1p log2 log_sigmoid_forward logical_not max mean median min mish
    nan_to_num nanmedian nansum neg nonzero prod reciprocal relu round rsqrt sgn sigmoid sign signbit silu sin sinc sinh
    softplus softshrink sort sqrt std std_mean sum tan tanh trace tril triu trunc var var_mean zero_ uniform_ normal_
    bernoulli_ _unique2 unique_consecutive clone linalg_qr _linalg_svd _pdist_forward""": lambda x: (x,),
    """add atan2 bitwise_and bitwise_or bitwise_xor div eq equal floor_divide fmod ge gt le logaddexp logaddexp2
    logical_and logical_or logical_xor lt maximum minimum mm mse_loss mul ne pow remainder rsub smooth_l1_loss sub
    soft_margin_loss xlogy binary_cross_entropy binary_cross_entropy_with_logits kl_div l1_loss copy_ complex
    polar""": lambda x: (x, x),
    "addcdiv addcmul addmm lerp": lambda x: (x, x, x),
    "cumsum cumprod cummax cummin max.dim min.dim unique_dim": lambda x: (x, -1),
    "clamp clamp_min clamp_max fill_ topk kthvalue multinomial repeat_interleave": lambda x: (x, 1),
    "flip logsumexp": lambda x: (x, [-1]),
    "_softmax _log_softmax": lambda x: (x, -1, False),
    "_softmax_backward_data _log_softmax_backward_data": lambda x: (x, x, -1, x.dtype),
    "elu_backward": lambda x: (x, 1, 1, 1, False, x),
    "random_": lambda x: (x, 0, 2),
    "threshold": lambda x: (x, 0, 0),
    "_prelu_kernel": lambda x: (x, x[0]),
    "renorm": lambda x: (x, 2, 0, 1),
    "bmm": lambda x: (x[None], x[None]),
    "baddbmm": lambda x: (x[None], x[None], x[None]),
    "addbmm": lambda x: (x, x[None], x[None]),
    "mv": lambda x: (x, x[0]),
    "addmv": lambda x: (blank(x, len(x)), x, x[0]),
    "addr": lambda x: (blank(x, *x.shape), x[0], x[1]),
    "dot vdot searchsorted": lambda x: (x[0], x[1]),
    "_cdist_forward": lambda x: (x, x, 1.0, None),
    "cat stack": lambda x: ([x, x],),
    "repeat": lambda x: (x, [1] * x.ndim),
    "roll": lambda x: (x, [1], [-1]),
    "constant_pad_nd": lambda x: (x, [1, 1]),
    "where": lambda x: (mask(x), x, x),
    "masked_fill_": lambda x: (x, mask(x), 1),
    "masked_select": lambda x: (x, mask(x)),
    "masked_scatter_": lambda x: (x, mask(x), torch.ones(x.shape).to(x.dtype).to(x.device)),
    "index": lambda x: (x, [first(x)]),
    "_index_put_impl_": lambda x: (x, [first(x)], blank(x, *x.shape[1:])),
    "index_select": lambda x: (x, 0, first(x)),
    "index_fill_": lambda x: (x, 0, first(x), 1),
    "index_add index_copy": lambda x: (x, 0, first(x), blank(x, 1, *x.shape[1:])),
    "gather": lambda x: (x, 0, indices(x, *x.shape)),
    "scatter scatter_add": lambda x: (x, 0, indices(x, *x.shape), blank(x, *x.shape)),
    "take": lambda x: (x, first(x)),
    "embedding": lambda x: (x, first(x)),
    "embedding_dense_backward": lambda x: (x, indices(x, len(x)), 2, -1, False),
    "_embedding_bag _embedding_bag_forward_only": lambda x: (x, first(x), first(x)),
    "nll_loss_forward": lambda x: (x, indices(x, len(x)), None, 1, -100),
    "nll_loss2d_forward": lambda x: (image(x), indices(x, 1, *x.shape), None, 1, -100),
    "native_layer_norm": lambda x: (x, x.shape[-1:], None, None, 1e-5),
    "native_batch_norm": lambda x: (x, None, None, None, None, True, 0.1, 1e-5),
    "native_group_norm": lambda x: (x, None, None, len(x), x.shape[1], x[0, 0].numel(), 1, 1e-5),
    "convolution": lambda x: (image(x), image(x), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1),
    "avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d upsample_nearest2d": lambda x: (image(x), [2, 2]),
    "_adaptive_avg_pool3d upsample_nearest3d": lambda x: (image(x, 5), [1, 2, 2]),
    "upsample_linear1d": lambda x: (image(x, 3), [2], False),
    "upsample_bilinear2d upsample_bicubic2d": lambda x: (image(x), [2, 2], False),
    "upsample_nearest2d_backward": lambda x: (image(x), x.shape, [1, 1, 2, 2]),
    "upsample_bilinear2d_backward": lambda x: (image(x), x.shape, [1, 1, 2, 2], False),
    "col2im": lambda x: (x, [2, 5], [2, 2], [1, 1], [0, 0], [1, 1]),
    "arange.start_out": lambda x: (0, x.numel()),
    "eye.m_out": lambda x: x.shape,
}
BY_NAME = {name: make for names, make in ARGUMENTS.items() for name in names.split()}

# The overloads that a call by the operator's bare name reaches.
USUAL_OVERLOADS = {"", "default", "Tensor", "src", "self_int", "correction"}


def callable_operators(rule):
    """Those of a rule's operators that `call` reaches. Any others are further overloads of the same."""
    names = [name.removeprefix("aten::") for name in rule.operators]
    return [name for name in names if name in BY_NAME or name.partition(".")[2] in USUAL_OVERLOADS]


def call(operator, x):
    """Calls `operator`, written as in a rule. An in-place form takes the arguments of the functional one."""
    name, _, overload = operator.partition(".")
    make = BY_NAME.get(operator) or BY_NAME.get(name) or BY_NAME[name.removesuffix("_")]
    function = getattr(aten, name)
    if overload.endswith("out"):
        return getattr(function, overload)(*make(x), out=x)
    return function(*make(x))


def sample(dtype=torch.float32, shape=(4, 4)):
    return torch.ones(shape).to(dtype).npu()
