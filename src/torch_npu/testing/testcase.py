"""The base class of npu tests, and the entry point of a test file."""

import inspect
import os
import random
import re
import sys
import time
import unittest
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import expecttest
import torch
from torch.types import Device

from torch_npu.testing import _performance
from torch_npu.testing._absolute_rule import AbsoluteRule, differ
from torch_npu.testing._relative_rule import RelativeRule
from torch_npu.testing.common_utils import set_npu_device

__all__ = ["IS_IN_CI", "TEST_REPORT_PATH", "TestCase", "run_tests"]

IS_IN_CI = os.environ.get("IN_CI") == "1"
TEST_REPORT_PATH = os.environ.get("TEST_REPORT_PATH", "test-reports")


def run_tests() -> None:
    """Run the tests of ``__main__`` and exit. With ``IN_CI=1``, write XML reports under ``TEST_REPORT_PATH``."""
    runner = None
    if IS_IN_CI:
        import xmlrunner

        caller = sys._getframe(1).f_code.co_filename
        reports = os.path.join(TEST_REPORT_PATH, caller.removesuffix(".py").replace(os.sep, "."))
        runner = xmlrunner.XMLTestRunner(output=reports, verbosity=1 if {"-v", "--verbose"}.isdisjoint(sys.argv) else 2)
    unittest.main(testRunner=runner)


@contextmanager
def _every_warning() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def _unexpected(caught: Sequence[warnings.WarningMessage]) -> str | None:
    lines = [warnings.formatwarning(w.message, w.category, w.filename, w.lineno) for w in caught]
    return "Caught unexpected warnings:\n" + "".join(lines) if lines else None


class TestCase(expecttest.TestCase):
    """Selects the device for each class, seeds torch and ``random`` for each test, and compares tensors."""

    maxDiff = None
    exact_dtype = False
    npu_device: ClassVar[str]
    _precision = 1e-5

    def __init__(self, method_name: str = "runTest") -> None:
        super().__init__(method_name)

    @property
    def precision(self) -> float:
        """The default tolerance of ``assertEqual`` and its relatives."""
        return self._precision

    @precision.setter
    def precision(self, prec: float) -> None:
        self._precision = prec

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        random.seed(seed)
        torch.manual_seed(seed)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """Run the test. With ``PERF_TEST_ENABLE``, run it again, now warm, and hold that time against the baseline."""
        result = super().run(result)
        if _performance.PERF_TEST_ENABLE and result is not None:
            try:
                self._check_run_time()
            except self.failureException as error:
                result.addFailure(self, (type(error), error, error.__traceback__))  # type: ignore[arg-type]
        return result

    def _check_run_time(self) -> None:
        timed = unittest.TestResult()
        start = time.perf_counter()
        super().run(timed)
        seconds = time.perf_counter() - start
        if timed.wasSuccessful() and not timed.skipped and not timed.expectedFailures:
            self._fail_on(_performance.judge_run_time(self.id(), seconds))

    def _fail_on(self, problem: str | None, message: object = None) -> None:
        if problem is not None:
            self.fail(f"{problem} : {message}" if message else problem)

    def _tolerance_and_message(self, prec: float | str | None, message: object) -> tuple[float, object]:
        # unittest's third positional argument is the message.
        if isinstance(prec, str):
            return self.precision, message or prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: object = None,
    ) -> None:
        """Compare tensors, arrays, numbers or sequences of them, allowing a few outliers.

        Shapes, dtypes and the positions of NaNs must match. The tolerance t is ``prec16`` for float16 and otherwise
        ``prec``. The comparison fails if more than a fraction t of the elements have an absolute error above t, and
        also more than that fraction have a relative error above t. Matching infinities count as errors.

        Booleans must be equal, and bfloat16 must pass ``allclose`` with both tolerances at ``prec16``. Sequences are
        paired up to the end of the shorter. ``auto_trans_dtype`` first converts a tensor ``x`` to the dtype of ``y``.
        """
        self._fail_on(RelativeRule(prec, prec16, auto_trans_dtype).mismatch(x, y), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: object = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Bound the absolute error of numbers and tensors, however nested, by ``prec``. Anything else must be equal.

        A tensor ``y`` is converted to the dtype of ``x``, unless ``exact_dtype`` requires the dtypes to match.
        Infinities fail, even matching ones, without ``allow_inf``.
        """
        prec, message = self._tolerance_and_message(prec, message)
        rule = AbsoluteRule(prec, bool(allow_inf), self.exact_dtype if exact_dtype is None else exact_dtype)
        self._fail_on(rule.mismatch(x, y), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: object = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        """``assertEqual`` with a tolerance of ``10 ** -places``, or else ``delta``."""
        self.assertEqual(x, y, delta if places is None else 10.0**-places, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: object = "") -> None:
        """Tensors must differ in shape or by at least ``prec`` somewhere. Anything else must be unequal."""
        prec, message = self._tolerance_and_message(prec, message)
        if not differ(x, y, prec):
            self._fail_on(f"expected a difference between {x!r} and {y!r}", message)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: object = ""
    ) -> None:
        """``assertEqual`` for two tensors that must have the same dtype and may hold matching infinities."""
        self.assertEqual(x, y, 0 if x.dtype == torch.bool else prec, message, allow_inf=True, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        """Like ``assertIn``, but by identity."""
        if all(item is not obj for item in iterable):
            self.fail("object not found in iterable")

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Compare ``s`` with the file ``expect/<class>.<method>[-<subname>].expect`` beside the test's source.

        ``EXPECTTEST_ACCEPT=1`` writes the file instead.
        """
        stem = f"{type(self).__name__}.{self._testMethodName}" + (f"-{subname}" if subname else "")
        path = Path(inspect.getfile(type(self))).resolve().parent / "expect" / f"{stem}.expect"
        if expecttest.ACCEPT:
            path.parent.mkdir(exist_ok=True)
            path.write_text(s, encoding="utf-8")
        elif path.exists():
            self.assertMultiLineEqual(path.read_text(encoding="utf-8"), s)
        else:
            self.fail(f"{path} does not exist. Run with EXPECTTEST_ACCEPT=1 to record this output:\n{s}")

    def assertExpectedRaises(
        self, exc_type: type[BaseException], call_fn: Callable[..., object], *args: Any, **kwargs: Any
    ) -> None:
        """Require an exception, and pass its text to ``assertExpected`` along with the keyword ``subname``."""
        subname = kwargs.pop("subname", None)
        with self.assertRaises(exc_type) as raised:
            call_fn(*args, **kwargs)
        self.assertExpected(str(raised.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """``assertExpected`` without TorchScript's qualified names, which vary from run to run."""
        self.assertExpected(re.sub("__torch__[^ ]+", "", s), subname)

    def assertWarns(self, call_fn: Callable[..., object], msg: str = "") -> Any:  # type: ignore[override]
        """Require ``call_fn()`` to warn. Given a warning class instead, return unittest's context manager."""
        if isinstance(call_fn, type) and issubclass(call_fn, Warning):
            return super().assertWarns(call_fn, msg=msg or None)
        with _every_warning() as caught:
            call_fn()
        self._fail_on(None if caught else "no warning was issued", msg)
        return None

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _every_warning() as caught:
            call_fn()
        self._fail_on(_unexpected(caught), msg)

    @contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Let the block issue matching warnings, such as those given once per process, and no others."""
        with _every_warning() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self._fail_on(_unexpected(caught))

    def genSparseTensor(
        self, size: Sequence[int], sparse_dim: int, nnz: int, is_uncoalesced: bool, device: Device = "cpu"
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a random COO tensor and copies of its indices and values. Uncoalesced, it has each index twice."""
        if nnz and 0 in size[:sparse_dim]:
            raise RuntimeError(f"invalid arguments: a tensor of size {tuple(size)} has no room for {nnz} entries")
        repeats = 2 if is_uncoalesced else 1
        values = torch.randn(repeats * nnz, *size[sparse_dim:], device=device)
        extents = torch.tensor(size[:sparse_dim], device=device)[:, None]
        indices = (torch.rand(sparse_dim, nnz, device=device) * extents).long().repeat(1, repeats)
        sparse = torch.sparse_coo_tensor(indices, values, tuple(size), check_invariants=True)
        if not is_uncoalesced:
            sparse = sparse.coalesce()
        return sparse, sparse._indices().clone(), sparse._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """Return ``t.coalesce()``, after checking it against a sum of the duplicates that uses no sparse kernel."""
        positions = [tuple(index) for index in t._indices().cpu().t().tolist()]
        slots = {position: slot for slot, position in enumerate(sorted(set(positions)))}
        values = t._values().cpu()
        sums = values.new_zeros(len(slots), *values.shape[1:])
        sums.index_add_(0, torch.tensor([slots[position] for position in positions], dtype=torch.long), values)

        if t.is_coalesced():
            self.assertEqual(positions, list(slots), 0, "the tensor is wrongly marked as coalesced")
        coalesced = t.coalesce()
        self.assertTrue(coalesced.is_coalesced())
        self.assertEqual(coalesced._indices().cpu().t().tolist(), list(slots), 0)
        self.assertEqual(coalesced._values(), sums, allow_inf=True)
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        return self.safeCoalesce(t).to_dense()
