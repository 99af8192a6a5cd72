import torch
import torch.nn.functional as F
from rule_cases import Case, ones, pair, zeros


def floats(*shape):
    return ones(*shape, dtype=torch.float32)


def identity():
    return torch.eye(3).npu()


def encoder_layer(training):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True).npu().train(training)
    with torch.no_grad():
        layer(floats(2, 3, 8))


def masked_attention():
    layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).npu().eval()
    x = floats(2, 3, 8)
    with torch.no_grad():
        layer(x, x, x, key_padding_mask=zeros(2, 3, dtype=torch.bool))


def fused_step(optimizer):
    weight = floats(4).requires_grad_()
    weight.grad = floats(4)
    optimizer([weight], fused=True).step()


def weight_norm():
    torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4).npu())(floats(2, 4)).sum().backward()


def third_party(key):
    with torch.library._scoped_library("third_party", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, key)
        torch.ops.third_party.twice(floats(4))


def scatter_reduce(reduce="sum", dtype=torch.float32, include_self=True):
    values = ones(4, dtype=dtype)
    values.scatter_reduce(0, zeros(4, dtype=torch.int64), values, reduce, include_self=include_self)


def masked_softmax(shape=(2, 2, 4, 4), dim=3):
    torch._masked_softmax(floats(*shape), zeros(*shape, dtype=torch.bool), dim, 2)


def adaptive_pool(dtype):
    F.adaptive_max_pool3d(ones(1, 1, 2, 2, 2, dtype=dtype), 1)


def shrink(width):
    F.interpolate(floats(1, 1, 2, width), (2, 2), mode="bilinear", antialias=True)


ID = "cpu-fallback"
CASES = [
    Case(ID, lambda: torch.maximum(ones(4), ones(4)), lambda: torch.fmax(ones(4), ones(4))),
    Case(ID, lambda: floats(4).log_(), lambda: floats(4).lgamma_()),
    Case(ID, lambda: floats(4).normal_(), lambda: floats(4).log_normal_()),
    Case(ID, lambda: ones(4).max(), lambda: torch.max(ones(4), out=zeros())),
    Case(ID, lambda: floats(4).conj_physical_(), lambda: ones(4, dtype=torch.complex64).conj_physical_()),
    Case(ID, lambda: torch.inverse(identity()), lambda: torch.linalg.inv(identity())),
    Case(ID, lambda: torch.slogdet(identity()), lambda: torch.linalg.slogdet(identity())),
    Case(ID, lambda: torch.linalg.cholesky(identity()), lambda: torch.linalg.cholesky_ex(identity())),
    Case(ID, lambda: identity().nanmedian(0), lambda: identity().mode(0)),
    Case(ID, lambda: identity().bool().all((0, 1)), lambda: identity().logcumsumexp(0)),
    Case(ID, weight_norm, lambda: torch.linalg.det(identity())),
    Case(ID, masked_attention, lambda: masked_softmax(dim=2)),
    pair(ID, encoder_layer, {"training": True}, {"training": False}),
    pair(ID, fused_step, {"optimizer": torch.optim.AdamW}, {"optimizer": torch.optim.Adam}),
    pair(ID, third_party, {"key": "CompositeExplicitAutograd"}, {"key": "CPU"}),
    pair(ID, scatter_reduce, {}, {"reduce": "amax"}),
    pair(ID, scatter_reduce, {}, {"dtype": torch.float16}),
    pair(ID, scatter_reduce, {}, {"include_self": False}),
    pair(ID, masked_softmax, {}, {"shape": (2, 4, 4), "dim": 2}),
    pair(ID, adaptive_pool, {"dtype": torch.float32}, {"dtype": torch.float64}),
    pair(ID, lambda correction: floats(4).var(correction=correction), {"correction": 2.0}, {"correction": 1.5}),
    pair(ID, shrink, {"width": 100}, {"width": 101}),
]
