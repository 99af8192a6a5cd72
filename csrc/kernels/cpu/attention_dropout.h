// Dropout stores no mask. Whether it keeps a score is a hash of the seed and the score's number, which
// ops/attention/core_plain.cpp restates.
#pragma once

#include "kernels/attention.h"
#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// Chris Wellons's lowbias32.
template <class Word>
NPU_INLINE Word mix(Word x) {
  x = (x ^ x >> 16U) * 0x7feb352dU;
  x = (x ^ x >> 15U) * 0x846ca68bU;
  return x ^ x >> 16U;
}

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout)
      : dropout_(dropout),
        first_key_(mix(static_cast<uint32_t>(dropout.seed))),
        second_key_(mix(static_cast<uint32_t>(dropout.seed >> 32U) ^ first_key_)),
        threshold_(static_cast<int32_t>(dropout.keep * 0x1p24F)),
        gain_(dropout.keep > 0 ? 1 / dropout.keep : 0) {}

  // All ones in the lanes of the scores from `first` on that the seed keeps.
  NPU_INLINE Ints kept(uint64_t first) const {
    const Bits low = bit_cast<Bits>(lane_numbers()) + static_cast<uint32_t>(first);
    const Bits high = static_cast<uint32_t>(first >> 32U) - bit_cast<Bits>(low < static_cast<uint32_t>(first));
    return bit_cast<Ints>(mix(mix(low ^ first_key_) ^ (high + second_key_)) >> 8U) < threshold_;
  }

  // Applies it to `count` floats, padded to whole vectors, of the scores from `first` on.
  NPU_INLINE void apply(uint64_t first, int64_t count, float* values) const {
    if (dropout_.keep == 1 && dropout_.bits == nullptr) {
      return;
    }
    if (dropout_.bits != nullptr) {
      for (uint64_t score = first; score < first + count; ++score, ++values) {
        *values = (dropout_.bits[score / 8] & 1U << score % 8) != 0 ? *values * gain_ : 0;
      }
      return;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      store(values + i, kept(first + i) ? load(values + i) * gain_ : Vec{});
    }
  }

 private:
  Dropout dropout_;
  uint32_t first_key_;
  uint32_t second_key_;
  int32_t threshold_;
  float gain_;
};

}  // namespace
}  // namespace torch_npu::kernels
