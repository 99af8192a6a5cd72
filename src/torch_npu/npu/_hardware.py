"""Names that only a chip can serve. They exist because projects import them, and raise when called."""

from collections.abc import Callable
from typing import NoReturn

__all__ = [
    "check_uce_in_memory",
    "finalize_dump",
    "init_dump",
    "restart_device",
    "set_aoe",
    "set_dump",
    "stop_device",
    "stress_detect",
    "utilization",
]


def _needs_chip(name: str, purpose: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name} {purpose}, which needs an Ascend chip")

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = f"On a chip this {purpose}. Here it raises NotImplementedError."
    return refuse


check_uce_in_memory = _needs_chip("check_uce_in_memory", "looks for uncorrectable memory errors")
finalize_dump = _needs_chip("finalize_dump", "stops CANN's operator dump")
init_dump = _needs_chip("init_dump", "starts CANN's operator dump")
restart_device = _needs_chip("restart_device", "resumes a device after a fault")
set_aoe = _needs_chip("set_aoe", "dumps graphs for CANN's tuner")
set_dump = _needs_chip("set_dump", "configures CANN's operator dump")
stop_device = _needs_chip("stop_device", "aborts a device's work after a fault")
stress_detect = _needs_chip("stress_detect", "runs a hardware self-test")
utilization = _needs_chip("utilization", "reads the driver's load counters")
