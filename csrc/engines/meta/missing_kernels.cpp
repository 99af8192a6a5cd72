#include "engines/meta/missing_kernels.h"

#include <ATen/ops/empty.h>

#include <map>

namespace torch_npu::meta {
namespace {

using at::Tensor;
using torch::jit::Stack;

// A result with the shape of an argument, and its dtype unless one is given.
struct Like {
  size_t argument;
  std::optional<at::ScalarType> dtype = {};
};

// Those that a model can call on large tensors. The CPU's kernel gives the shapes of the others.
const std::map<std::string_view, std::vector<Like>>& like_arguments() {
  static const auto* const table = new std::map<std::string_view, std::vector<Like>>{
      {"aten::_fused_adagrad_", {}},
      {"aten::_fused_adam_", {}},
      {"aten::_fused_adamw_", {}},
      {"aten::_fused_sgd_", {}},
      {"aten::_cummax_helper", {}},
      {"aten::_cummin_helper", {}},
      {"aten::_dirichlet_grad", {{0}}},
      {"aten::_fake_quantize_learnable_per_channel_affine", {{0}}},
      {"aten::_fake_quantize_learnable_per_tensor_affine", {{0}}},
      {"aten::_logcumsumexp", {{0}}},
      {"aten::_masked_softmax", {{0}}},
      {"aten::_sample_dirichlet", {{0}}},
      {"aten::_standard_gamma", {{0}}},
      {"aten::_standard_gamma_grad", {{0}}},
      {"aten::binomial", {{0}}},
      {"aten::glu_backward_jvp", {{0}}},
      {"aten::glu_jvp", {{0}}},
      {"aten::_ctc_loss_backward", {{1}}},
      {"aten::_masked_softmax_backward", {{1}}},
      {"aten::adaptive_avg_pool3d_backward", {{1}}},
      {"aten::fractional_max_pool3d_backward", {{1}}},
      {"aten::multi_margin_loss_backward", {{1}}},
      {"aten::multilabel_margin_loss_backward", {{1}}},
      {"aten::_fake_quantize_learnable_per_channel_affine_backward", {{1}, {2}, {3}}},
      {"aten::_fake_quantize_learnable_per_tensor_affine_backward", {{1}, {2}, {3}}},
      {"aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", {{0}, {0, at::kBool}}},
      {"aten::fake_quantize_per_channel_affine_cachemask", {{0}, {0, at::kBool}}},
      {"aten::fake_quantize_per_tensor_affine_cachemask", {{0}, {0, at::kBool}}},
  };
  return *table;
}

// [batch, length, 3 * width] -> three of [batch, heads, length, width / heads]
Stack split_into_heads(const Tensor& qkv, int64_t heads) {
  TORCH_CHECK(qkv.dim() == 3 && heads > 0 && qkv.size(2) % (3 * heads) == 0,
              "_transform_bias_rescale_qkv: expected a last dimension that 3 times ", heads,
              " heads divide, but got shape ", qkv.sizes());
  const Tensor part = at::empty({qkv.size(0), heads, qkv.size(1), qkv.size(2) / (3 * heads)}, qkv.options());
  return {part, part, part};
}

}  // namespace

std::optional<Stack> run_missing_kernel(const c10::OperatorHandle& op, const Stack& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::_transform_bias_rescale_qkv") {
    return split_into_heads(arguments[0].toTensor(), arguments[2].toInt());
  }
  // TransformerEncoder then keeps its padding, which needs more memory and no nested tensor.
  if (schema.name() == "aten::_nested_tensor_from_mask_left_aligned") {
    return Stack{false};
  }
  const auto entry = like_arguments().find(schema.name());
  if (entry == like_arguments().end()) {
    return std::nullopt;
  }
  Stack results;
  for (const Like& like : entry->second) {
    const Tensor& model = arguments[like.argument].toTensor();
    results.emplace_back(
        schema.arguments().back().is_out()
            ? arguments.back().toTensor().resize_(model.sizes())
            : at::empty(model.sizes(), model.options().dtype(like.dtype.value_or(model.scalar_type()))));
  }
  return results;
}

}  // namespace torch_npu::meta
