// Composite operators that promise fp64, but get there by the dtype-only cast that gives fp32 on this device.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_npu::this_file {
namespace {

// Converts the real inputs first, so that the composite has nothing left to cast.
void run_in_double(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const auto value = [&](size_t i) -> c10::IValue& { return torch::jit::peek(*stack, i, arguments.size()); };
  const std::optional<int> dtype = op.schema().argumentIndexWithName("dtype");
  if (!dtype || value(*dtype).toOptional<at::ScalarType>() == at::kDouble) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!value(i).isTensor() || arguments[i].alias_info() != nullptr) {
        continue;
      }
      // The norms refuse integers, and still should.
      const at::Tensor& tensor = value(i).toTensor();
      if (dtype ? tensor.is_floating_point() : !tensor.is_complex()) {
        value(i) = tensor.to(tensor.device(), at::kDouble);
      }
    }
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void register_all(torch::Library& library) {
  for (const char* name :
       {"float_power.Tensor_Tensor", "float_power.Tensor_Tensor_out", "float_power.Scalar", "float_power.Scalar_out",
        "float_power.Tensor_Scalar", "float_power.Tensor_Scalar_out", "float_power_.Tensor", "linalg_matrix_norm",
        "linalg_matrix_norm.out", "linalg_matrix_norm.str_ord", "linalg_matrix_norm.str_ord_out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_in_double>());
  }
}

// Above autograd, which sees the operators that they call; and below it, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_all(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_all(m); }

}  // namespace
}  // namespace torch_npu::this_file
