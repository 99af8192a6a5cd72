// Operators whose engine kernel cannot be used as it is, restated in other npu operators, and choices that
// PyTorch leaves to the device.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

namespace torch_npu {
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

// Without a choice for the device, attention takes the path whose memory is quadratic in the sequence length.
// The engine chooses, but its aliases do not show that a mask needs a gradient, which only that path gives.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped) {
  if (mask.has_value() && mask->requires_grad()) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
}

const at::native::RegisterPRIVATEUSE1Dispatch attention_choice(at::native::_fused_sdp_choice_stub, &choose_attention);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("native_dropout", TORCH_FN(native_dropout)); }

}  // namespace
}  // namespace torch_npu
