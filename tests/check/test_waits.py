"""Operators after which the host has waited for the stream, so that another stream may read what it wrote."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from rule_cases import ones

import torch_npu
from torch_npu import check


def dropout_mask(values, sync):
    torch_npu._npu_dropout_gen_mask(values, [128], 0.5, 1, 0, sync=sync)


# Each takes two float32 ones and two int64 ones.
WAITING = {
    "item": lambda x, n: x[0].item(),
    "equal": lambda x, n: torch.equal(x, x),
    "allclose": lambda x, n: torch.allclose(x, x),
    "nonzero": lambda x, n: x.nonzero(),
    "where": lambda x, n: torch.where(x > 0),
    "masked_select": lambda x, n: x.masked_select(x > 0),
    "unique": lambda x, n: x.unique(),
    "unique_consecutive": lambda x, n: x.unique_consecutive(),
    "bincount": lambda x, n: n.bincount(),
    "repeat_interleave": lambda x, n: x.repeat_interleave(n),
    "one_hot": lambda x, n: F.one_hot(n),
    "mask": lambda x, n: x[None][:, x > 0],
    "masked write": lambda x, n: x.index_put_((x > 0,), x.clone()),
    "host index": lambda x, n: x[torch.tensor([0, 1])],
    "index_fill": lambda x, n: x.index_fill(0, n, 1),
    "normal": lambda x, n: torch.normal(0.0, x),
    "histc": lambda x, n: x.histc(),
    "searchsorted": lambda x, n: torch.searchsorted(x, x, sorter=n),
    "fallback": lambda x, n: x.lgamma(),
    "dropout mask": lambda x, n: dropout_mask(x, sync=True),
}
ASYNCHRONOUS = {
    "add": lambda x, n: x + x,
    "repeat_interleave": lambda x, n: x.repeat_interleave(n, output_size=2),
    "one_hot": lambda x, n: F.one_hot(n, 2),
    "index": lambda x, n: x[None][:, n],
    "indexed write": lambda x, n: x.index_put_((n,), x.clone()),
    "normal": lambda x, n: torch.normal(x, 1.0),
    "histc": lambda x, n: x.histc(min=0, max=2),
    "searchsorted": lambda x, n: torch.searchsorted(x, x),
    "inverse": lambda x, n: x.diag().inverse(),
    "dropout mask": lambda x, n: dropout_mask(x, sync=False),
}


def races_after(call):
    values, counts, shared = ones(2, dtype=torch.float32), ones(2, dtype=torch.int64), ones(4)
    with check.mode("warn"), warnings.catch_warnings():
        warnings.simplefilter("ignore", check.CheckWarning)
        check.clear()
        shared.add_(1)
        call(values, counts)
        with torch.npu.stream(torch.npu.Stream()):
            shared.sum()
        torch.npu.synchronize()
    return any(found.kind == "race" for found in check.findings())


@pytest.mark.parametrize("name", WAITING)
def test_a_waiting_operator_orders_its_stream(name):
    assert not races_after(WAITING[name])


@pytest.mark.parametrize("name", ASYNCHRONOUS)
def test_an_asynchronous_operator_does_not(name):
    assert races_after(ASYNCHRONOUS[name])
