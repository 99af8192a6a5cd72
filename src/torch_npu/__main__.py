"""`python -m torch_npu` describes the device."""

import argparse
import platform

import torch

import torch_npu
from torch_npu import _C


def describe() -> dict[str, object]:
    chip = _C._chip()
    return {
        "Chip profile": f"{chip.name} (SoC {chip.soc_version})",
        "Memory": f"{chip.memory_bytes >> 20} MiB a device",
        "Cores": f"{chip.cube_cores} cube, {chip.vector_cores} vector",
        "Devices": torch_npu.npu.device_count(),
        "Engine": _C._engine(),
        "Instruction set": f"{_C._instruction_set()} on {platform.machine()}",
        "Threads": torch.get_num_threads(),
        "torch_npu": torch_npu.version.__version__,
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "CANN followed": torch_npu.utils.get_cann_version(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch_npu", description="Prints the chip profile, engine, instruction set and versions."
    )
    parser.parse_args()
    try:
        facts = describe()
    except (ValueError, NotImplementedError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    for name, value in facts.items():
        print(f"{name:<17}{value}")


if __name__ == "__main__":
    main()
