"""Turn one test method into a test for each dtype, npu format or operator."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

__all__ = [
    "Dtypes",
    "Formats",
    "feed_data",
    "gen_op_input",
    "gen_ops_testcase",
    "instantiate_ops_tests",
    "instantiate_tests",
]

_Test = TypeVar("_Test", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class Dtypes:
    """Mark a test method with the dtypes to instantiate it for."""

    def __init__(self, *args: torch.dtype) -> None:
        if not args:
            raise RuntimeError("No dtypes given")
        if any(not isinstance(dtype, torch.dtype) for dtype in args):
            raise RuntimeError(f"Unknown dtype in {args}")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["dtypes"] = self.args
        return fn


class Formats:
    """Mark a test method with the npu formats to instantiate it for."""

    def __init__(self, *args: int) -> None:
        if not args:
            raise RuntimeError("No formats given")
        self.args = args

    def __call__(self, fn: _Test) -> _Test:
        vars(fn)["formats"] = self.args
        return fn


def feed_data(func: Callable[..., Any], new_name: str, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """Return a test method called ``new_name`` that runs ``func`` with these arguments."""

    @functools.wraps(func)
    def test(self: Any) -> Any:
        return func(self, *args, **kwargs)

    test.__name__ = new_name
    return test


def _test_name(stem: str, values: Iterable[object]) -> str:
    return "_".join([stem, *(str(value).removeprefix("torch.") for value in values)])


def _parameter_for(word: str, template: Callable[..., Any]) -> str:
    matches = [name for name in inspect.signature(template).parameters if word in name]
    if len(matches) != 1:
        amount = "Multiple matches" if matches else "No match"
        raise RuntimeError(f"{amount} for {word} among the parameters of {template.__name__}")
    return matches[0]


def instantiate_tests(arg: type | None = None, **kwargs: Any) -> Any:
    """Class decorator: replace each method marked by ``Dtypes`` or ``Formats`` with one test per combination.

    ``test_add`` becomes ``test_add_float16_2`` and so on. The values go to the parameters whose names contain "dtype"
    and "format", and a parameter named ``device`` gets "npu". Keyword arguments have no effect, as on Ascend.
    """
    if arg is None:
        return instantiate_tests
    for name, template in dict(vars(arg)).items():
        axes = {
            _parameter_for(word, template): getattr(template, mark)
            for word, mark in (("dtype", "dtypes"), ("format", "formats"))
            if inspect.isfunction(template) and hasattr(template, mark)
        }
        if not axes:
            continue
        fixed = {"device": "npu"} if "device" in inspect.signature(template).parameters else {}
        delattr(arg, name)
        for values in itertools.product(*axes.values()):
            case = _test_name(name, values)
            setattr(arg, case, feed_data(template, case, **fixed, **dict(zip(axes, values, strict=True))))
    return arg


def gen_op_input(testcase: str, func: Callable[..., Any], op_info: Any) -> Mapping[str, Iterable[Any]]:
    """Return the dtypes and formats to test an operator with: the method's own marks, or else the operator's."""
    if "test_variant_consistency_eager" in testcase:
        # Whether an operator's variants agree does not depend on the dtype, so one is enough.
        supported = list(op_info.dtypesIfNPU)
        dtypes = {torch.float32 if torch.float32 in supported else supported[-1]}
    else:
        dtypes = getattr(func, "dtypes", None) or op_info.dtypesIfNPU
    return {"dtype": dtypes, "npu_format": getattr(func, "formats", None) or op_info.formats}


def gen_ops_testcase(
    cls: type, func: Callable[..., Any], name: str, keys: Iterable[str], value: Sequence[Any], op_info: Any
) -> None:
    """Add to ``cls`` the test that calls ``func`` with ``op=op_info`` and ``keys`` set to ``value``, dtype first."""
    arguments = dict(zip(keys, value, strict=True))
    case = _test_name(f"{func.__name__}_{name}", (v for k, v in arguments.items() if k in ("dtype", "npu_format")))
    test = feed_data(func, case, op=op_info, **arguments)
    # Operator databases written for Ascend file their decorators under "cpu".
    for decorate in op_info.get_decorators(cls.__name__, func.__name__, "cpu", value[0], {}):
        test = decorate(test)
    setattr(cls, case, test)


def instantiate_ops_tests(op_db: Iterable[Any]) -> Callable[[_Class], _Class]:
    """Class decorator: replace each ``test_*`` method with one test per operator, dtype and format.

    An operator is an ``OpInfo`` that also has ``dtypesIfNPU`` and ``formats``.
    """
    operators = list(op_db)

    def instantiate(cls: _Class) -> _Class:
        for name, template in inspect.getmembers(cls, callable):
            if not name.startswith("test_"):
                continue
            for op_info in operators:
                axes = gen_op_input(name, template, op_info)
                for values in itertools.product(*axes.values()):
                    gen_ops_testcase(cls, template, op_info.name, axes, values, op_info)
            if name in vars(cls):
                delattr(cls, name)
            if hasattr(cls, name):
                # An inherited template can only be hidden.
                setattr(cls, name, None)
        return cls

    return instantiate
