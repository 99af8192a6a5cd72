// Elementary functions on vectors, to about two units in the last place. NaN goes through.
#pragma once

#include "kernels/cpu/simd.h"

namespace torch_npu::kernels {
namespace {

// exp(x) for x <= 0, down to the subnormals.
NPU_INLINE Vec exp_nonpositive(Vec x) {
  // exp(x) = 2^n * exp(r), with n = round(x / ln 2). Adding 1.5 * 2^23 rounds, and leaves n in the low bits.
  constexpr float kRound = 0x1.8p23F;
  x = x < -104.0F ? splat(-104.0F) : x;
  const Vec shifted = x * 1.44269504F + kRound;
  const Vec n = shifted - kRound;
  const Vec r = x - n * 0.693359375F + n * 2.12194440e-4F;  // ln 2 in two parts; n times the first is exact

  // Taylor's series: with |r| <= 0.35 the first term left out is below 6e-9.
  Vec series = splat(1.0F / 5040);
  for (const float coefficient : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + coefficient;
  }
  // 2^n may be subnormal, so it is applied as 2^(n + 64) and 2^-64.
  return series * bit_cast<Vec>((bit_cast<Bits>(shifted) + (127U + 64U)) << 23) * 0x1p-64F;
}

// log(1 + x) for 0 <= x <= 1, as 2 atanh(t / 2) with t = x / (1 + x / 2). The series is in t^2 / 4 <= 1/9.
NPU_INLINE Vec log1p_unit(Vec x) {
  const Vec t = x / (1.0F + 0.5F * x);
  const Vec square = 0.25F * t * t;
  Vec series = splat(1.0F / 13);
  for (const float coefficient : {1.0F / 11, 1.0F / 9, 1.0F / 7, 1.0F / 5, 1.0F / 3, 1.0F}) {
    series = series * square + coefficient;
  }
  return t * series;
}

}  // namespace
}  // namespace torch_npu::kernels
