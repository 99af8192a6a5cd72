// A cast changes no value, so the gradient passes through. The cast itself is in bridge/format_ops.cpp.
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

const bool registered = register_gradient(
    "npu::_npu_format_cast",
    {.arguments = {0}, .formula = [](const Backward& backward) { return backward.grads; }, .sizes_only = {0}});

}  // namespace
}  // namespace torch_npu::ops::this_file
