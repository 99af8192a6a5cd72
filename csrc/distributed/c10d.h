// PyTorch's Backend.hpp includes all of ATen, so only the files that must see it include this, and first.
#pragma once

#undef TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <torch/csrc/distributed/c10d/Backend.hpp>
