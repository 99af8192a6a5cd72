import math
import warnings
from collections import OrderedDict

import expecttest
import numpy as np
import pytest
import torch
from torch import tensor

from torch_npu.testing import testcase


@pytest.fixture
def case():
    return testcase.TestCase()


def sparse(indices, values, size=4, **options):
    return torch.sparse_coo_tensor([indices], values, (size,), check_invariants=False, **options)


@pytest.mark.parametrize(
    ("x", "same", "different"),
    [
        (1.0, 1.000009, 1.00002),
        (1, tensor([1]), tensor([1, 1])),
        (1, True, None),
        (np.bool_(True), tensor(True), tensor(False)),
        (np.uint8(3), np.uint8(3), np.uint8(4)),
        ("abc", "abc", "abd"),
        (None, None, "None"),
        ({1, 2}, {2, 1}, {1, 3}),
        ([1, (2.0,)], (1, [2.000001]), [1, (2.1,)]),
        ([1, 2], tensor([1, 2]), [1, 2, 3]),
        (np.eye(2), torch.eye(2), np.ones((2, 2))),
        ({"a": 1, "b": 2}, {"b": 2.000001, "a": 1}, {"a": 1, "b": 3}),
        ({"a": 1}, {"a": 1}, {"a": 1, "b": 2}),
        (OrderedDict(a=1, b=2), OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
        (tensor([1.0]), tensor([1.000005], dtype=torch.float64), tensor([1.00002])),
        (tensor(1.0), tensor(1), tensor([1.0])),
        (tensor([1.0]).bfloat16(), tensor([1.0]), tensor([1.001])),
        (tensor([math.nan, 1]), tensor([math.nan, 1]), tensor([1, math.nan])),
        (tensor([1j]), tensor([-1j]).conj(), tensor([-1j])),
        (tensor([True]), tensor([True]), tensor([False])),
        (tensor([1], dtype=torch.int8), tensor([1]), tensor([5])),
        (tensor([2**62]), tensor([2**62]), tensor([2**62 + 1])),
        (torch.empty(0, 2), torch.empty(0, 2), torch.empty(2, 0)),
        (sparse([1, 1], [1.0, 2.0]), sparse([1], [3.0]), sparse([2], [3.0])),
        (sparse([1], [3.0]), sparse([1], [3.0]), sparse([1], [4.0])),
        (sparse([1], [3.0]), sparse([1], [3.0]), sparse([1], [3.0], size=5)),
        (sparse([1], [3.0]), sparse([1], [3.0]), tensor([0, 3.0, 0, 0])),
    ],
)
def test_equal(case, x, same, different):
    case.assertEqual(x, same)
    with pytest.raises(AssertionError):
        case.assertEqual(x, different)


def test_equal_across_devices(case):
    values = torch.arange(4.0)
    case.assertEqual(values.to("npu"), values)
    with pytest.raises(AssertionError, match=r"3 of 4 .* index \(3,\)"):
        case.assertEqual(values.to("npu"), values * 2)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_equal_quantized(case):
    def per_tensor(value, scale):
        return torch.quantize_per_tensor(tensor([value]), scale, 0, torch.qint8)

    def per_channel(scale):
        return torch.quantize_per_channel(torch.zeros(1, 2), tensor([scale]), tensor([0]), 0, torch.qint8)

    case.assertEqual(per_tensor(1.0, 0.5), per_tensor(1.0, 0.5))
    case.assertEqual(per_channel(0.5), per_channel(0.5))
    for x, y, complaint in [
        (per_tensor(1.0, 0.5), per_tensor(2.0, 0.5), "int_repr"),
        (per_tensor(1.0, 0.5), per_tensor(2.0, 1.0), "scale"),
        (per_tensor(1.0, 0.5), tensor([1.0]), "quantized"),
        (per_channel(0.5), per_channel(1.0), "scales"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            case.assertEqual(x, y)


@pytest.mark.parametrize("wrap", [float, tensor])
def test_infinities_need_allow_inf_and_the_same_sign(case, wrap):
    case.assertEqual(wrap(math.inf), wrap(math.inf), allow_inf=True)
    with pytest.raises(AssertionError):
        case.assertEqual(wrap(math.inf), wrap(math.inf))
    with pytest.raises(AssertionError):
        case.assertEqual(wrap(math.inf), wrap(-math.inf), allow_inf=True)


def test_exact_dtype_by_argument_or_attribute(case):
    x, y = [torch.ones(1)], [torch.ones(1).half()]
    with pytest.raises(AssertionError, match="dtype error"):
        case.assertEqual(x, y, exact_dtype=True)
    case.exact_dtype = True
    case.assertEqual(x, y, exact_dtype=False)
    with pytest.raises(AssertionError, match="dtype error"):
        case.assertEqual(x, y)


def test_third_argument_is_a_tolerance_or_a_message(case):
    case.assertEqual(1.0, 1.05, 0.1)
    with pytest.raises(AssertionError, match="my note"):
        case.assertEqual(1.0, 1.05, "my note")
    case.precision = 0.1
    case.assertEqual(1.0, 1.05, "my note")


@pytest.mark.parametrize(("loose", "tight"), [({"places": 2}, {"places": 3}), ({"delta": 0.01}, {"delta": 0.001})])
def test_almost_equal(case, loose, tight):
    case.assertAlmostEqual(tensor([1.0]), tensor([1.005]), **loose)
    with pytest.raises(AssertionError, match="my note"):
        case.assertAlmostEqual(tensor([1.0]), tensor([1.005]), msg="my note", **tight)


@pytest.mark.parametrize(
    ("x", "same", "different"),
    [
        (1.0, 1.0, 1.000001),
        ("a", "a", "b"),
        ([1, 2], [1, 2], [1, 3]),
        (np.ones(2), np.ones(2), np.array([1, 2])),
        (tensor([1]), 1, 2),
        (tensor([1.0, 1.0]), tensor([1.0, 1.000001]), tensor([1.0, 1.1])),
        (torch.ones(2), torch.ones(2), torch.ones(3)),
        (tensor([math.nan]), tensor([math.nan]), tensor([0.0])),
        (tensor([math.inf, 0]), tensor([math.inf, 0]), tensor([math.inf, 1])),
        (tensor([True]), tensor([True]), tensor([False])),
    ],
)
def test_not_equal(case, x, same, different):
    case.assertNotEqual(x, different)
    with pytest.raises(AssertionError, match="expected a difference"):
        case.assertNotEqual(x, same)


def test_not_equal_rejects_equal_tensors_at_zero_tolerance(case):
    with pytest.raises(AssertionError):
        case.assertNotEqual(torch.ones(1), torch.ones(1), 0)


@pytest.mark.parametrize("wrong", [tensor(1.5), tensor(math.nan), tensor(1), tensor([1.0])])
def test_tensors_slow_equal(case, wrong):
    case.assertTensorsSlowEqual(tensor(1.0), tensor(1.05), 0.1)
    with pytest.raises(AssertionError):
        case.assertTensorsSlowEqual(tensor(1.0), wrong, 0.1)


def test_object_in_goes_by_identity(case):
    item = [1]
    case.assertObjectIn(item, [0, item])
    with pytest.raises(AssertionError, match="not found"):
        case.assertObjectIn(item, [0, [1]])


def warn():
    warnings.warn("careful now", UserWarning, stacklevel=1)


def test_warns(case):
    case.assertWarns(warn)
    with pytest.raises(AssertionError, match="my note"):
        case.assertWarns(list, "my note")


def test_warns_as_context_manager(case):
    with case.assertWarns(UserWarning):
        warn()
    with pytest.raises(AssertionError), case.assertWarns(FutureWarning):
        warn()


def test_not_warn(case):
    case.assertNotWarn(list)
    with pytest.raises(AssertionError, match="careful now"):
        case.assertNotWarn(warn)


@pytest.mark.parametrize("other", [(UserWarning, "something else"), (FutureWarning, "careful")])
def test_maybe_warns(case, other):
    for action in (warn, list):
        with case.maybeWarnsRegex(UserWarning, "careful"):
            action()
    with pytest.raises(AssertionError, match="unexpected warnings"), case.maybeWarnsRegex(*other):
        warn()


@pytest.fixture
def expect_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(testcase, "__file__", str(tmp_path / "source.py"))
    monkeypatch.setattr(expecttest, "ACCEPT", False)
    (tmp_path / "expect").mkdir()
    return tmp_path / "expect"


def test_expected_records_only_on_request(case, expect_folder, monkeypatch):
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT"):
        case.assertExpected("text")
    monkeypatch.setattr(expecttest, "ACCEPT", True)
    case.assertExpected("text")
    assert (expect_folder / "TestCase.runTest.expect").read_text() == "text"


def test_expected_raises(case, expect_folder):
    def fail(text):
        raise ValueError(text)

    (expect_folder / "TestCase.runTest-sub.expect").write_text("right")
    case.assertExpectedRaises(ValueError, fail, "right", subname="sub")
    with pytest.raises(AssertionError, match="wrong"):
        case.assertExpectedRaises(ValueError, fail, "wrong", subname="sub")
    with pytest.raises(AssertionError, match="not raised"):
        case.assertExpectedRaises(ValueError, list, subname="sub")


def test_expected_strip_mangled(case, expect_folder):
    (expect_folder / "TestCase.runTest.expect").write_text("call  now")
    case.assertExpectedStripMangled("call __torch__.mangle_3.Net now")
    with pytest.raises(AssertionError):
        case.assertExpectedStripMangled("call __torch__.mangle_3.Net later")


@pytest.mark.parametrize("nnz", [0, 5])
@pytest.mark.parametrize("uncoalesced", [False, True])
def test_generated_sparse_tensors_survive_safe_coalesce(case, nnz, uncoalesced):
    generated, indices, values = case.genSparseTensor((3, 4, 2), 2, nnz, uncoalesced)
    assert generated.shape == (3, 4, 2)
    assert torch.equal(indices, generated._indices())
    assert torch.equal(values, generated._values())
    assert len(values) == 2 * nnz if uncoalesced else generated.is_coalesced()
    torch.testing.assert_close(case.safeToDense(generated), generated.to_dense())


def test_sparse_tensor_needs_room_for_its_entries(case):
    with pytest.raises(RuntimeError, match="invalid arguments"):
        case.genSparseTensor((0, 4), 2, 1, False)


def test_safe_coalesce_notices_a_false_mark(case):
    with pytest.raises(AssertionError, match="wrongly marked"):
        case.safeCoalesce(sparse([1, 1], [1.0, 2.0], is_coalesced=True))
