#pragma once

#include <cstdint>

namespace torch_npu {

// One seed of a seed and an offset, such that neighbouring ones give unrelated streams. Each step is the finaliser of
// SplitMix64, which is a bijection.
inline uint64_t scramble(uint64_t seed, uint64_t offset) {
  const auto mix = [](uint64_t bits) {
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  };
  return mix(mix(seed) + offset);
}

}  // namespace torch_npu
