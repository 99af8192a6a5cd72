"""`torch.npu.config`."""

from torch_npu import _C


class _Config:
    def _allow_internal_format(self, allow: bool) -> None:
        _C._allow_internal_formats(bool(allow))

    allow_internal_format = property(
        fset=_allow_internal_format,
        doc="Whether later casts may give a private format. It can be set but not read, as upstream's.",
    )


config = _Config()
