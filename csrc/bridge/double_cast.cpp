// The chip has fp64 tensors, but a conversion that names only a dtype, such as .double(), gives fp32.
#include <ATen/ops/_to_copy_native.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <cstdio>
#include <mutex>

namespace torch_npu::this_file {
namespace {

// Autograd converts gradients to the dtypes of their tensors with the same call, and fails unless it gets those. Other
// nodes get no exception, so that a checkpointed function computes the same dtypes when backward runs it again.
bool differentiating_doubles() {
  const auto node = torch::autograd::get_current_node();
  if (node == nullptr) {
    return false;
  }
  for (uint32_t i = 0; i < node->num_inputs(); ++i) {
    if (node->input_metadata(i).dtype() == at::kDouble) {
      return true;
    }
  }
  return std::ranges::any_of(node->next_edges(), [](const torch::autograd::Edge& edge) {
    return edge.is_valid() && edge.function->input_metadata(edge.input_nr).dtype() == at::kDouble;
  });
}

at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                   std::optional<at::Device> device, std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<at::MemoryFormat> memory_format) {
  if (dtype == at::kDouble && !layout && !device && self.scalar_type() != at::kDouble && !differentiating_doubles()) {
    // As on the chip, this bypasses Python's warning filters.
    static std::once_flag once;
    std::call_once(once, [] {
      std::fputs(
          "Warning: npu devices do not support double dtype casts, so the result is float32. "
          "Name the device too, as in x.to(x.device, torch.float64), to get float64.\n",
          stderr);
    });
    dtype = at::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, memory_format);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_to_copy", TORCH_FN(to_copy)); }

}  // namespace
}  // namespace torch_npu::this_file
