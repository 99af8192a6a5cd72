"""Each call unpacks and repacks a private-format storage whole, which must not lose other threads' writes."""

from concurrent.futures import ThreadPoolExecutor

import torch
from engine_checks import ENGINE

import torch_npu


def packed_zeros():
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(torch.zeros(4, 500, device="npu"), torch_npu.Format.FRACTAL_NZ)


def test_a_write_made_while_an_operator_runs_survives_it(library):
    x = packed_zeros()

    def fill_after_another_write(view):
        with ThreadPoolExecutor(1) as other:
            other.submit(x[1].fill_, 2).result()
        view.fill_(1)

    library.define("fill(Tensor(a!) view) -> ()")
    library.impl("fill", fill_after_another_write, ENGINE.upper())
    torch.ops.npu_tests.fill(x[0].expand(3, 500))
    assert x.sum(1).tolist() == [500, 1000, 0, 0]
    assert torch_npu.get_npu_format(x) == torch_npu.Format.FRACTAL_NZ


def test_threads_count_in_their_own_rows():
    def count(row):
        return all(row.add_(1).min().item() == step for step in range(1, 201))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(count, packed_zeros()))
