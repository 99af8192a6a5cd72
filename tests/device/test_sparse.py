"""Sparse tensors on npu, against the CPU."""

import copy
import io

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def sparse(device, layout=torch.sparse_coo):
    dense = (torch.arange(24.0).view(4, 6) % 5 - 1).relu().to(device)
    return dense.to_sparse(layout=layout, blocksize=(2, 3) if layout in LAYOUTS[3:] else None)


def assert_same(got, want, device="npu:0"):
    assert got.device == torch.device(device)
    torch.testing.assert_close(got.cpu(), want)


@pytest.mark.parametrize("bag", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        torch.optim.SparseAdam,
        torch.optim.Adagrad,
    ],
)
def test_embeddings_train_with_accumulated_gradients(make_optimizer, dtype, bag):
    host = (nn.EmbeddingBag if bag else nn.Embedding)(11, 3, sparse=True, padding_idx=2, dtype=dtype)
    batches = torch.randint(11, (3, 2, 4, 2))
    models = [host, copy.deepcopy(host).to("npu:1")]
    for model in models:
        optimizer = make_optimizer(model.parameters())
        for step, pieces in enumerate(batches.to(model.weight.device)):
            optimizer.zero_grad(set_to_none=step == 1)
            for piece in pieces:
                model(piece).square().sum().backward()
            optimizer.step()
    assert models[1].weight.grad.is_sparse
    assert_same(models[1].weight.grad, host.weight.grad, "npu:1")
    assert_same(models[1].weight, host.weight, "npu:1")


def test_a_tied_weight_sums_sparse_and_dense_gradients():
    host, ids = nn.Embedding(5, 3, sparse=True), torch.tensor([4, 0, 4])
    models = [host, copy.deepcopy(host).npu()]
    for model in models:
        (model(ids.to(model.weight.device)) @ model.weight.T).square().sum().backward()
    assert_same(models[1].weight.grad, host.weight.grad)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conversions_and_copies(layout):
    host, x = sparse("cpu", layout), sparse("npu", layout)
    buffer = io.BytesIO()
    torch.save(x, buffer)
    buffer.seek(0)
    for same in (x, host.npu(), x.clone(), torch.load(buffer), torch.empty_like(x).copy_(host)):
        assert_same(same, host)
    assert_same(x.to("npu:1"), host, "npu:1")
    assert_same(x.to_dense(), host.to_dense())
    assert_same(x.half(), host.half())
    assert_same(torch.zeros_like(x), torch.zeros_like(host))
    assert "device='npu:0'" in repr(x) and f"nnz={host._nnz()}" in repr(x)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_share_memory(layout):
    x = sparse("npu", layout)
    values = x.values()
    values.add_(1)
    assert x.neg_() is x and x.values().data_ptr() == values.data_ptr()
    assert_same(values, -(sparse("cpu", layout).values() + 1))


def test_a_constructed_tensor_shares_its_parts_and_is_checked():
    indices, values = torch.tensor([[0, 1], [2, 0]], device="npu:1"), torch.ones(2, device="npu:1")
    x = torch.sparse_coo_tensor(indices, values, (2, 3), is_coalesced=True, check_invariants=True)
    values.mul_(3)
    assert x.indices().data_ptr() == indices.data_ptr() and x.t().to_dense().tolist() == [[0, 3], [0, 0], [3, 0]]
    with pytest.raises(RuntimeError, match="uncoalesced"):
        torch.sparse_coo_tensor(indices.flip(1), values, (2, 3), is_coalesced=True, check_invariants=True)
    with pytest.raises(RuntimeError, match="inconsistent"):
        torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=True)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_matrix_products_and_their_gradients(layout):
    results, right = [], torch.randn(6, 3)
    for device in ("npu", "cpu"):
        a, b = sparse(device, layout).requires_grad_(), right.to(device).requires_grad_()
        product = torch.sparse.mm(a, b)
        results.append([product, *torch.autograd.grad(product.square().sum(), [a, b])])
    for got, want in zip(*results, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("learned", [0, 1])
def test_a_reduced_product_remembers_its_maxima(learned):
    gradients, right = [], torch.randn(6, 3)
    for device in ("npu", "cpu"):
        operands = [sparse(device, torch.sparse_csr), right.to(device)]
        operands[learned].requires_grad_()
        gradients += torch.autograd.grad(torch.sparse.mm(*operands, "amax").sum(), operands[learned])
    assert_same(*gradients)


@pytest.mark.parametrize(
    "operator",
    [
        lambda x: x.add_(x.roll(1) if x.layout == torch.strided else x.to_dense().roll(1).to_sparse()),
        lambda x: torch.add(x, x, out=torch.empty(0, layout=torch.sparse_coo, device=x.device)),
        lambda x: torch.cat([x, x]).coalesce(),
        lambda x: x * x.to_dense() * 2,
        lambda x: x.zero_(),
        lambda x: x.unsqueeze(1).permute(2, 0, 1),
        lambda x: torch.sparse.sum(x, 0),
        lambda x: torch.sparse.softmax(x, 1),
        lambda x: torch.sparse.mm(x, x.t()),
        lambda x: x.to_dense().cos().sparse_mask(x),
        lambda x: x.index_select(1, x.indices()[0, :3]),
        lambda x: x[1],
        lambda x: copy.deepcopy(x),
    ],
)
def test_operators(operator):
    assert_same(operator(sparse("npu")), operator(sparse("cpu")))


def test_results_are_device_memory_and_are_freed():
    dense = torch.ones(1 << 16, device="npu")
    before = torch.npu.memory_allocated()
    x = dense.to_sparse()
    assert torch.npu.memory_allocated() - before == 12 << 16
    x += x
    del x
    assert torch.npu.memory_allocated() == before


def test_bad_arguments():
    x = sparse("npu")
    for other in (sparse("cpu"), sparse("npu:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(NotImplementedError, match=r"cos.*sparse COO"):
        x.cos()
    with pytest.raises(RuntimeError, match="sizes"):
        x.add_(x.t())
    assert_same(x, sparse("cpu"))
    x._values().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"_to_dense.*storage has 0"):
        x.to_dense()
