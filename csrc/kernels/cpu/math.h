// Elementary functions on vectors, to about two units in the last place unless they say otherwise. NaN goes through.
// Coefficients that are not plain fractions minimise the largest relative error over the stated range.
#pragma once

#include "kernels/cpu/simd.h"

namespace torch_npu::kernels {
namespace {

constexpr float kFloatInfinity = __builtin_inff();

// Horner's rule, from the highest power down.
template <class... Rest>
NPU_INLINE Vec polynomial(Vec x, float highest, Rest... rest) {
  Vec value = splat(highest);
  ((value = value * x + rest), ...);
  return value;
}

// `magnitude` has a clear sign bit.
NPU_INLINE Vec with_sign_of(Vec magnitude, Vec sign) {
  return bit_cast<Vec>(bit_cast<Bits>(magnitude) | (bit_cast<Bits>(sign) & 0x80000000U));
}

// ln 2 in two parts. The first times an exponent is exact.
constexpr float kLn2High = 0.693359375F;
constexpr float kLn2Low = -2.12194440e-4F;

// exp(x) * 2^shift, where n = round(x / ln 2) has n + shift in [-127, 128]. Those two ends give zero and infinity.
NPU_INLINE Vec shifted_exp(Vec x, Vec shift) {
  // exp(x) = 2^n * exp(r), with |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds, and leaves the biased n in the low bits.
  const Vec rounder = shift + (0x1.8p23F + 127);
  const Vec shifted = x * 1.44269504F + rounder;
  const Vec n = shifted - rounder;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  return polynomial(r, 0.00138146209F, 0.00836872682F, 0.041668389F, 0.166665211F, 0.49999994F, 1.0F, 1.0F) *
         bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
}

// exp(x) for x <= 0, down to the subnormals.
NPU_INLINE Vec exp_nonpositive(Vec x) { return shifted_exp(at_least(x, -104.0F), splat(64.0F)) * 0x1p-64F; }

// The cheapest exp. It is zero below -87.7 and infinite above 88.3, which is slightly early on both sides.
NPU_INLINE Vec exp_saturating(Vec x) { return shifted_exp(at_most(at_least(x, -88.0F), 89.0F), Vec{}); }

NPU_INLINE Vec exp(Vec x) {
  const Ints negative = x < 0.0F;
  return shifted_exp(at_most(at_least(x, -104.0F), 89.0F), negative ? splat(64.0F) : splat(-1.0F)) *
         (negative ? splat(0x1p-64F) : splat(2.0F));
}

NPU_INLINE Vec sigmoid(Vec x) { return 1.0F / (1.0F + exp_saturating(-x)); }

// x * sigmoid(x), also called swish.
NPU_INLINE Vec silu(Vec x) { return x / (1.0F + exp_saturating(-x)); }

NPU_INLINE Vec tanh(Vec x) {
  const Vec a = abs(x);
  const Vec square = x * x;
  const Vec series = polynomial(square, -0.00570477126F, 0.0206389055F, -0.0537396632F, 0.133314416F, -0.333332807F);
  return with_sign_of(a < 0.625F ? a + a * square * series : 1.0F - 2.0F / (exp_saturating(a + a) + 1.0F), x);
}

// erfc(x) * exp(x^2) for 0 <= x <= 10, to four units. Beyond that it is rougher, and exp(-x^2) is zero.
NPU_INLINE Vec scaled_erfc(Vec x) {
  const Vec t = 1.0F / (1.0F + 0.375F * x);
  return t * polynomial(t, 0.0615375489F, -0.287325263F, 0.432388991F, -0.229402676F, 0.273717523F, 0.12150792F,
                        0.205312744F, 0.210649744F, 0.211613476F);
}

NPU_INLINE Vec erf(Vec x) {
  const Vec a = abs(x);
  const Vec square = x * x;
  const Vec series = polynomial(square, 7.85365264e-5F, -0.000801013608F, 0.00518832169F, -0.0268538091F, 0.112835854F,
                                -0.37612626F, 0.128379166F);
  return with_sign_of(a < 1.0F ? a + a * series : 1.0F - scaled_erfc(a) * exp_saturating(-square), x);
}

// log(1 + x) for -1/2 <= x <= 1, as 2 atanh(t / 2) with t = x / (1 + x / 2). The series is in t^2 / 4 <= 1/9.
NPU_INLINE Vec log1p_unit(Vec x) {
  const Vec t = x / (1.0F + 0.5F * x);
  return t * polynomial(0.25F * t * t, 1.0F / 13, 1.0F / 11, 1.0F / 9, 1.0F / 7, 1.0F / 5, 1.0F / 3, 1.0F);
}

NPU_INLINE Vec log(Vec x) {
  // x = 2^n * m, with m within a factor of sqrt(2) of 1. Subnormals are first scaled by 2^24.
  const Ints subnormal = x < 0x1p-126F;
  const Bits bits = bit_cast<Bits>(subnormal ? x * 0x1p24F : x);
  const Bits exponent = (bits - bit_cast<uint32_t>(0.70710678F)) & 0xff800000U;
  const Vec n = __builtin_convertvector(bit_cast<Ints>(exponent), Vec) * 0x1p-23F - (subnormal ? splat(24.0F) : Vec{});
  const Vec finite = log1p_unit(bit_cast<Vec>(bits - exponent) - 1.0F) + n * kLn2Low + n * kLn2High;
  const Vec outside = x == 0.0F ? splat(-kFloatInfinity) : splat(__builtin_nanf(""));
  return x > 0.0F ? (x < kFloatInfinity ? finite : x) : outside;
}

}  // namespace
}  // namespace torch_npu::kernels
