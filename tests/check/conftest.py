import warnings

import pytest

from torch_npu import check


@pytest.fixture(autouse=True)
def _error_mode():
    with check.mode("error"), warnings.catch_warnings():
        warnings.simplefilter("ignore", check.CheckWarning)
        check.clear()
        yield
