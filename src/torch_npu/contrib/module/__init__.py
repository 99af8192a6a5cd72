"""`torch.nn` modules built on Ascend's operators."""

from torch_npu.contrib.module.roi_align import ROIAlign

__all__ = ["ROIAlign"]
