"""Support for writing tests against the npu device: see ``testcase``, ``common_utils`` and ``decorator``.

Importing this package points PyTorch's device-generic tests at the npu. It does not initialise the device.
"""

from torch_npu.testing._device_generic import redirect_to_npu as _redirect_to_npu

__all__: list[str] = []

_redirect_to_npu()
