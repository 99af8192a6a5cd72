"""`python -m torch_npu` describes the device, checks a program, or lists rules."""

import argparse
import platform

import torch

import torch_npu
from torch_npu import _C
from torch_npu.check import _commands


def describe() -> dict[str, object]:
    chip = _C._chip()
    return {
        "Chip profile": f"{chip.name} (SoC {chip.soc_version})",
        "Memory": f"{chip.memory_bytes >> 20} MiB a device",
        "Cores": f"{chip.cube_cores} cube, {chip.vector_cores} vector",
        "Devices": torch_npu.npu.device_count(),
        "Checks": torch_npu.check.current_mode(),
        "Engine": _C._engine(),
        "Instruction set": f"{_C._instruction_set()} on {platform.machine()}",
        "Threads": torch.get_num_threads(),
        "torch_npu": torch_npu.version.__version__,
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "CANN followed": torch_npu.utils.get_cann_version(),
    }


def _show_device(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    for name, value in describe().items():
        print(f"{name:<17}{value}")
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch_npu",
        description="With no command, prints the chip profile, engine, instruction set and versions.",
    )
    parser.set_defaults(run=_show_device, parser=parser)
    commands = parser.add_subparsers(title="commands")

    summary = (
        "run a program, and report whether it fits an Ascend chip and what that would refuse, race on or be slow at"
    )
    check = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    check.set_defaults(run=_commands.check, parser=check)
    _commands.add_check_arguments(check)

    rules = commands.add_parser("rules", help="print the checker's rules for an operator, with their sources")
    rules.set_defaults(run=_commands.show_rules, parser=rules)
    rules.add_argument("name", help="an operator, such as npu_quant_matmul or aten::sort, or a rule's id")

    options = parser.parse_args()
    try:
        status = options.run(options.parser, options)
    except (ValueError, NotImplementedError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    if status != 0:
        parser.exit(status)


if __name__ == "__main__":
    main()
