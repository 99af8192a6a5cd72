"""Ascend's storage formats."""

import enum

import torch


class Format(enum.IntEnum):
    """CANN's format ids."""

    # Labels on dense data.
    ND = 2
    NCHW = 0
    NCDHW = 30
    NHWC = 1
    NDHWC = 27

    # Private formats, laid out in blocks.
    FRACTAL_NZ = 29
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33

    # FRACTAL_NZ with another block width. These are not implemented.
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51

    # Ids that no tensor can have, on the chip either.
    UNDEFINED = -1
    NC = 35
    NCL = 47
    HWCN = 16
    NC1HWC0_C04 = 12

    def __str__(self) -> str:
        return self.name


def get_npu_format(tensor: torch.Tensor) -> Format:
    """The format of the tensor's storage, which all its views share."""
    return Format(torch.ops.npu.get_npu_format(tensor))
