// Recurrent layers in half types run in fp32 and round once, like other operators. Left to PyTorch's composite, they
// would round the state at every step, and sum each weight's gradient over the steps in the half type.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_npu::this_file {
namespace {

using torch::jit::Stack;

bool is_float_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().is_floating_point(); }

bool is_all(const c10::IValue& value, at::ScalarType dtype) {
  if (value.isTensorList()) {
    return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& each) { return is_all(each, dtype); });
  }
  return !is_float_tensor(value) || value.toTensor().scalar_type() == dtype;
}

void convert(c10::IValue& value, at::ScalarType dtype) {
  if (value.isTensorList()) {
    std::vector<at::Tensor> tensors = value.toTensorVector();
    for (at::Tensor& tensor : tensors) {
      tensor = tensor.to(dtype);
    }
    value = tensors;
  } else if (is_float_tensor(value)) {
    value = value.toTensor().to(dtype);
  }
}

// A single step, as in decoding, gains nothing that would pay for a copy of the weights.
bool has_several_steps(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<int> batch_first = schema.argumentIndexWithName("batch_first");
  if (!batch_first) {
    return arguments[1].toTensor().numel() > 1;  // a packed sequence has a batch size for each step
  }
  const at::Tensor& input = arguments[0].toTensor();
  return input.dim() == 3 && input.size(arguments[*batch_first].toBool() ? 1 : 0) > 1;
}

void run_widened(const c10::OperatorHandle& op, Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const size_t first = stack->size() - arguments.size();
  const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
  const bool autocasting = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastPrivateUse1);
  const bool widens = (dtype == at::kHalf || dtype == at::kBFloat16) && !autocasting &&
                      has_several_steps(op.schema(), arguments) &&
                      std::ranges::all_of(arguments, [&](const c10::IValue& each) { return is_all(each, dtype); });
  const auto convert_all = [&](at::ScalarType to) {
    for (size_t i = first; widens && i < stack->size(); ++i) {
      convert((*stack)[i], to);
    }
  };
  convert_all(at::kFloat);
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  convert_all(dtype);
}

void register_all(torch::Library& library) {
  for (const char* name : {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data",
                           "rnn_relu.input", "rnn_relu.data"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_widened>());
  }
}

// Above autograd, which sees the operators that they call; and below it, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_all(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_all(m); }

}  // namespace
}  // namespace torch_npu::this_file
