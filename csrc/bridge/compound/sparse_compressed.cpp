// Sparse CSR, CSC, BSR and BSC tensors: compressed indices, plain indices and values.
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/core/grad_mode.h>
#include <torch/library.h>

#include "bridge/compound/kernels.h"

namespace torch_npu {
namespace {

at::SparseCsrTensorImpl& impl_of(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

Parts split_compressed(const at::Tensor& tensor) {
  const at::SparseCsrTensorImpl& source = impl_of(tensor);
  return {
      {source.compressed_indices(), source.plain_indices(), source.values()},
      [sizes = c10::DimVector(source.sizes()), layout = source.layout()](const Parts::Dense& dense, at::Tensor target) {
        const at::Tensor& values = dense[2];
        if (!target.defined()) {
          target = at::detail::make_tensor<at::SparseCsrTensorImpl>(keys_beside(kSparseCompressed, values),
                                                                    values.device(), layout, values.dtype());
        }
        impl_of(target).set_layout(layout);
        impl_of(target).set_member_tensors(dense[0], dense[1], values, c10::IntArrayRef(sizes));
        return target;
      }};
}

// The kernel records where its maxima were only if an argument requires a gradient, and the backward pass reads them
// unchecked. Dense aliases never require one, so the sparse argument says so for both.
void multiply_and_reduce(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Plan plan = plan_for(op, kSparseCompressed);
  c10::IValue& self = torch::jit::peek(*stack, 0, plan.argument_count);
  if (at::GradMode::is_enabled() && torch::jit::peek(*stack, 1, plan.argument_count).toTensor().requires_grad()) {
    self = self.toTensor().tensor_data().set_requires_grad(true);
  }
  run_compound_on_engine(op, plan, *stack);
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, m) {
  m.impl("_sparse_mm_reduce_impl", torch::CppFunction::makeFromBoxedFunction<&multiply_and_reduce>());
}

constexpr auto kPortable = std::to_array<std::string_view>({
    "aten::_nnz",
    "aten::_pin_memory",
    "aten::copy_",
    "aten::dense_dim",
    "aten::empty",
    "aten::empty_like",
    "aten::is_pinned",
    "aten::sparse_dim",
});

}  // namespace

constinit const Kind kSparseCompressed{"sparse compressed", c10::DispatchKey::SparseCsr, &split_compressed, kPortable};

}  // namespace torch_npu
