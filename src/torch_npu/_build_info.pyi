# The module is written by the build.
VERSION: str
TORCH_RELEASE: str
