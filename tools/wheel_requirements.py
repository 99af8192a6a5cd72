"""Build-time metadata: a wheel requires the PyTorch release that it was compiled against."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    # The CPU and CUDA builds of one release share an ABI, so the local label (+cpu) is dropped.
    release = version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={release}", *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel built from the sdist may meet another torch than the sdist did."""
    return {"dependencies": True}
