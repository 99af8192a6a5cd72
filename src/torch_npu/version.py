"""This package's version: the PyTorch release that it is built for, and a local part."""

from torch_npu._build_info import VERSION as __version__

__all__ = ["__version__", "git_version"]

# Upstream's word for a build that recorded no commit.
git_version = "Unknown"
