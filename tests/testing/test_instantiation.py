import unittest
from types import SimpleNamespace

import pytest
import torch

from torch_npu.testing.common_utils import SupportedDevices
from torch_npu.testing.decorator import (
    Dtypes,
    Formats,
    feed_data,
    gen_op_input,
    instantiate_ops_tests,
    instantiate_tests,
)


def returned(cls):
    """Map the name of each test that unittest would find to what it returns."""
    return {name: getattr(cls(name), name)() for name in unittest.TestLoader().getTestCaseNames(cls)}


def operator(name, dtypes, decorators=()):
    return SimpleNamespace(name=name, dtypesIfNPU=dtypes, formats=(2,), get_decorators=lambda *_: decorators)


@pytest.mark.parametrize("instantiate", [instantiate_tests, instantiate_tests()])
def test_each_combination_becomes_a_test(instantiate):
    @instantiate
    class Case(unittest.TestCase):
        @Dtypes(torch.half, torch.int)
        @Formats(0, 29)
        def test_both(self, device, dtype, npu_format):
            return device, dtype, npu_format

        @SupportedDevices(["Ascend910B"])
        @Dtypes(torch.bool)
        def test_wrapped(self, input_dtype):
            return input_dtype

        def test_plain(self):
            return "plain"

    assert returned(Case) == {
        "test_both_float16_0": ("npu", torch.half, 0),
        "test_both_float16_29": ("npu", torch.half, 29),
        "test_both_int32_0": ("npu", torch.int, 0),
        "test_both_int32_29": ("npu", torch.int, 29),
        "test_wrapped_bool": torch.bool,
        "test_plain": "plain",
    }


@pytest.mark.parametrize(
    ("method", "complaint"),
    [(lambda self, dtype, out_dtype: None, "Multiple matches for dtype"), (lambda self: None, "No match for dtype")],
)
def test_exactly_one_parameter_must_take_the_value(method, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        instantiate_tests(type("Case", (), {"test_it": Dtypes(torch.half)(method)}))


@pytest.mark.parametrize(
    ("mark", "args", "complaint"), [(Dtypes, (), "No dtypes"), (Dtypes, ("half",), "Unknown"), (Formats, (), "No form")]
)
def test_marks_reject_bad_arguments(mark, args, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        mark(*args)


def test_feed_data():
    test = feed_data(lambda self, a, b: (self, a, b), "test_fed", 1, b=2)
    assert (test.__name__, test("self")) == ("test_fed", ("self", 1, 2))


def test_each_operator_becomes_a_test():
    class Inherited:
        @Dtypes(torch.int8)
        @Formats(3)
        def test_marked(self, dtype, op, npu_format):
            return op.name, dtype, npu_format

    @instantiate_ops_tests([operator("abs", [torch.half, torch.float]), operator("neg", [torch.int])])
    class Case(Inherited, unittest.TestCase):
        def test_op(self, dtype, op, npu_format):
            return op.name, dtype, npu_format

    assert returned(Case) == {
        "test_op_abs_float16_2": ("abs", torch.half, 2),
        "test_op_abs_float32_2": ("abs", torch.float, 2),
        "test_op_neg_int32_2": ("neg", torch.int, 2),
        "test_marked_abs_int8_3": ("abs", torch.int8, 3),
        "test_marked_neg_int8_3": ("neg", torch.int8, 3),
    }


def test_all_decorators_of_an_operator_apply():
    def append(letter):
        return lambda test: lambda self: test(self) + letter

    @instantiate_ops_tests([operator("abs", [torch.half], [append("a"), append("b")])])
    class Case(unittest.TestCase):
        def test_op(self, dtype, op, npu_format):
            return "-"

    assert returned(Case) == {"test_op_abs_float16_2": "-ab"}


@pytest.mark.parametrize(
    ("supported", "chosen"), [([torch.float, torch.half], torch.float), ([torch.int, torch.half], torch.half)]
)
def test_variant_consistency_takes_one_dtype(supported, chosen):
    axes = gen_op_input("test_variant_consistency_eager", print, operator("abs", supported))
    assert axes == {"dtype": {chosen}, "npu_format": (2,)}
