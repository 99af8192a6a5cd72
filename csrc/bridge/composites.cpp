// Operators whose engine kernel or composite cannot be used as it is, restated in other npu operators.
#include <ATen/ops/_cdist_forward.h>
#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/_pdist_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include "bridge/bridge.h"

namespace torch_npu::this_file {
namespace {

// It takes no generator, so the engine's kernel would draw from the engine's default one instead of the device's.
std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  const auto mask_options = input.options().dtype(at::kBool);
  if (!train.value_or(true)) {
    return {input.clone(), at::ones_like(input, mask_options)};
  }
  TORCH_CHECK(p >= 0 && p <= 1, "native_dropout: expected a probability from 0 to 1, but got ", p);
  at::Tensor mask = at::empty_like(input, mask_options).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

// As on the chip, int32 classes give an int32 result, and a class out of range gives a row of zeros.
at::Tensor one_hot(const at::Tensor& self, int64_t classes) {
  TORCH_CHECK(self.scalar_type() == at::kLong || self.scalar_type() == at::kInt,
              "one_hot is only applicable to index tensor of type int32 or int64, but got ", self.scalar_type());
  TORCH_CHECK(classes >= -1, "one_hot: expected num_classes to be at least -1, but got ", classes);
  TORCH_CHECK(classes > 0 || self.sym_numel() != 0, "Can not infer total number of classes from empty tensor.");
  if (classes == -1) {
    const auto largest = self.max().item<int64_t>();
    TORCH_CHECK(largest < std::numeric_limits<int64_t>::max(), "one_hot: expected fewer classes than ", largest);
    classes = std::max<int64_t>(largest, 0) + 1;
  }
  const at::Tensor matches = self.unsqueeze(-1).eq(at::arange(classes, self.options().dtype(at::kLong)));
  return matches.to(self.scalar_type(), /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::Contiguous);
}

// The chip lets its indices write into a tensor on the host.
at::Tensor& index_put(at::Tensor& self, const c10::List<std::optional<at::Tensor>>& indices, const at::Tensor& values,
                      bool accumulate) {
  if (!self.is_cpu()) {
    return at::_index_put_impl_(self, indices, values, accumulate);
  }
  c10::List<std::optional<at::Tensor>> on_host;
  for (const std::optional<at::Tensor>& index : indices.vec()) {
    on_host.push_back(index && index->defined() ? index->cpu() : index);
  }
  return at::_index_put_impl_(self, on_host, values, accumulate);
}

at::Tensor nnpack_convolution(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                              c10::IntArrayRef padding, c10::IntArrayRef stride) {
  return at::convolution(input, weight, bias, stride, padding, {1, 1}, /*transposed=*/false, {0, 0}, /*groups=*/1);
}

// For composite operators with a dtype rule, which must see the whole operator and not its steps.
void cross_whole(const c10::OperatorHandle& op, torch::jit::Stack* stack) { run_on_engine(op, Plan(op), *stack); }

// (grad, x1, [x2,] p, distances). For p = inf, the gradient goes to the coordinate whose difference equals the
// distance. None equals one that was rounded to half, so those are computed again in fp32.
void distance_gradient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const double p = arguments[arguments.size() - 2].toDouble();
  if (std::isinf(p) && c10::isReducedFloatingType(arguments.back().toTensor().scalar_type())) {
    const auto wide = [&](size_t i) { return arguments[i].toTensor().to(at::kFloat).contiguous(); };
    stack->back() = arguments[2].isTensor() ? at::_cdist_forward(wide(1), wide(2), p, std::nullopt)
                                            : at::_pdist_forward(wide(1), p);
  }
  cross_whole(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"_cdist_backward", "_pdist_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&distance_gradient>());
  }
  m.impl("native_dropout", TORCH_FN(native_dropout));
  m.impl("one_hot", TORCH_FN(one_hot));
  m.impl("index_put_", TORCH_FN(index_put));
  m.impl("_nnpack_spatial_convolution", TORCH_FN(nnpack_convolution));
  for (const char* name : {"binary_cross_entropy_with_logits", "soft_margin_loss", "soft_margin_loss_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&cross_whole>());
  }
}

// one_hot has no autograd kernel but its composite one, which a device kernel switches off.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("one_hot", TORCH_FN(one_hot)); }

}  // namespace
}  // namespace torch_npu::this_file
