// Strided nested tensors: one buffer. The sizes, strides and offsets of the components are on the host whatever the
// device. Jagged ones are a Python subclass over dense tensors, and need nothing here.
#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_nested_view_from_buffer_native.h>
#include <torch/library.h>

#include "bridge/bridge.h"
#include "bridge/compound/kind.h"

namespace torch_npu {
namespace {

// How many elements of the buffer the components reach.
int64_t extent(const at::native::NestedTensorImpl& tensor) {
  const at::Tensor& sizes = tensor.get_nested_sizes();
  if (sizes.dim() == 0) {
    return 0;
  }
  const auto row = [rank = sizes.size(1)](const at::Tensor& table, int64_t index) {
    return c10::IntArrayRef(table.const_data_ptr<int64_t>() + index * rank, rank);
  };
  const int64_t* offsets = tensor.get_storage_offsets().const_data_ptr<int64_t>();
  size_t furthest = 0;
  for (int64_t i = 0; i < sizes.size(0); ++i) {
    furthest = std::max(furthest, at::detail::computeStorageNbytes(row(sizes, i), row(tensor.get_nested_strides(), i),
                                                                   /*itemsize=*/1, offsets[i]));
  }
  return static_cast<int64_t>(furthest);
}

Parts split_nested(const at::Tensor& tensor) {
  const at::native::NestedTensorImpl& source = *at::native::get_nested_tensor_impl(tensor);
  return {{leading_elements(tensor, tensor.dtype(), extent(source))},
          [sizes = source.get_nested_sizes(), strides = source.get_nested_strides(),
           offsets = source.get_storage_offsets()](const Parts::Dense& dense, at::Tensor target) {
            if (!target.defined()) {
              return at::detail::make_tensor<at::native::NestedTensorImpl>(dense[0], sizes, strides, offsets);
            }
            // The shapes of a nested tensor never change.
            target.unsafeGetTensorImpl()->set_storage_keep_dtype(dense[0].storage());
            return target;
          }};
}

// Its second argument is the table of sizes.
void from_padded(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Plan plan = [&] {
    Plan with_host_sizes(op);
    with_host_sizes.arguments.at(1).any_device = true;
    return with_host_sizes;
  }();
  run_on_engine(op, plan, *stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_nested_from_padded", torch::CppFunction::makeFromBoxedFunction<&from_padded>());
  m.impl("_nested_view_from_buffer", TORCH_FN(at::native::_nested_view_from_buffer));
}

constexpr auto kPortable = std::to_array<std::string_view>({
    "aten::_native_multi_head_attention",
    "aten::_nested_tensor_size",
    "aten::_nested_tensor_storage_offsets",
    "aten::_nested_tensor_strides",
    "aten::_pin_memory",
    "aten::_to_copy",
    "aten::_transformer_encoder_layer_fwd",
    "aten::bmm",
    "aten::copy_",
    "aten::empty_like",
    "aten::is_pinned",
    "aten::is_same_size",
    "aten::linear",
    "aten::linear_backward",
    "aten::matmul",
    "aten::matmul_backward",
    "aten::native_dropout",
    "aten::ones_like",
});

}  // namespace

constinit const Kind kNested{"nested", c10::DispatchKey::NestedTensor, &split_nested, kPortable};

}  // namespace torch_npu
