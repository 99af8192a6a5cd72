// The mask that npu_fusion_attention's dropout applies for a seed and an offset: bit i % 8 of byte i / 8 is set if
// element i is kept. Zero bytes pad it to a multiple of 128 bits. `self` gives only the device.
#include "ops/attention/fusion_attention.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr const char* kOp = "_npu_dropout_gen_mask";
constexpr int64_t kBlockBytes = 16;

int64_t used_bytes(at::IntArrayRef size) { return (c10::multiply_integers(size) + 7) / 8; }

Tensor output(const Tensor& self, at::IntArrayRef size, double p, int64_t /*seed*/, int64_t /*offset*/,
              std::optional<bool> /*parallel*/, std::optional<bool> /*sync*/) {
  TORCH_CHECK(p >= 0 && p <= 1, kOp, ": dropout probability has to be between 0 and 1, but got ", p);
  c10::SymDimVector nonzero;  // a 0 would hide sizes whose product overflows before it
  for (const int64_t each : size) {
    TORCH_CHECK(each >= 0, kOp, ": expected sizes that are not negative, but got ", size);
    nonzero.emplace_back(std::max<int64_t>(each, 1));
  }
  check_output_size(kOp, nonzero);
  return new_output(self, {(used_bytes(size) + kBlockBytes - 1) / kBlockBytes * kBlockBytes}, at::kByte);
}

template <void (*kFill)(const attention::Dropout&, const Tensor&)>
Tensor generate(const Tensor& self, at::IntArrayRef size, double p, int64_t seed, int64_t offset,
                std::optional<bool> parallel, std::optional<bool> sync) {
  Tensor mask = output(self, size, p, seed, offset, parallel, sync);
  kFill(fusion_attention::seeded_dropout(1 - p, seed, offset), mask.slice(0, 0, used_bytes(size)));
  mask.slice(0, used_bytes(size)).zero_();
  return mask;
}

const bool registered = Operator(
                            "npu::_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, "
                            "*, bool? parallel=True, bool? sync=None) -> Tensor")
                            .shapes<output>()
                            .plain<generate<attention::dropout_bits_plain>>()
                            .cpu<generate<attention::dropout_bits_tuned>>()
                            .done();

}  // namespace
}  // namespace torch_npu::ops::this_file
