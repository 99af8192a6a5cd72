// A vector of floats as wide as the instruction set being compiled, on the compilers' vector extensions.
//
// at::vec is not used because its baseline is scalar and its headers would multiply the build time by the number of
// variants. Everything here has internal linkage, so the linker cannot mix variants.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "kernels/launch.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define NPU_INLINE [[gnu::always_inline]] inline

#if defined(__AVX2__) && !defined(__AVX512F__)
#define NPU_256_BITS
#endif

namespace torch_npu::kernels {
namespace {

constexpr Isa kIsa = Isa::NPU_ISA;
constexpr int64_t kLanes = kIsa == Isa::kAvx512 ? 16 : kIsa == Isa::kAvx2 ? 8 : 4;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));  // half as many lanes

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class To, class From>
NPU_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
NPU_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NPU_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

NPU_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

NPU_INLINE Vec splat(float value) { return value - Vec{}; }
NPU_INLINE Vec abs(Vec v) { return bit_cast<Vec>(bit_cast<Bits>(v) & 0x7fffffffU); }

// Bounds that let NaN through. GCC makes a comparison and a blend of the portable form when the bound is a constant.
NPU_INLINE Vec at_least(Vec v, float bound) {
#ifdef NPU_256_BITS
  return _mm256_max_ps(splat(bound), v);
#else
  return larger(splat(bound), v);
#endif
}

NPU_INLINE Vec at_most(Vec v, float bound) {
#ifdef NPU_256_BITS
  return _mm256_min_ps(splat(bound), v);
#else
  return smaller(splat(bound), v);
#endif
}

// The lanes of a and b, numbered consecutively, that `Pick::lane` names for each lane of the result.
template <class Pick, size_t... kLane>
NPU_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(kLane)...});
#endif
}

template <class Pick>
NPU_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

// Interleaves the low (0) or high (1) halves of a and b.
template <int kHalf>
struct Zip {
  static constexpr int lane(int i) { return i / 2 + kHalf * kLanes / 2 + i % 2 * kLanes; }
};

// The even (0) or odd (1) lanes of a, then of b.
template <int kParity>
struct Unzip {
  static constexpr int lane(int i) { return 2 * i + kParity; }
};

template <int kDistance>
struct Rotate {
  static constexpr int lane(int i) { return (i + kDistance) % kLanes; }
};

template <int kDistance = kLanes / 2>
NPU_INLINE float sum_lanes(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return sum_lanes<kDistance / 2>(v + shuffle<Rotate<kDistance>>(v, v));
  }
}

template <int kDistance = kLanes / 2>
NPU_INLINE float largest_lane(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return largest_lane<kDistance / 2>(larger(v, shuffle<Rotate<kDistance>>(v, v)));
  }
}

// Within each group of four lanes, interleaves runs of kWidth lanes from the low (0) or high (1) halves of a and b.
template <int kWidth, int kHalf>
struct ZipInGroups {
  static constexpr int lane(int i) {
    return i / 4 * 4 + 2 * kHalf + (kWidth == 1 ? i % 4 / 2 : i % 2) + i / kWidth % 2 * kLanes;
  }
};

// The even (0) or odd (1) groups of four lanes of a, then of b.
template <int kParity>
struct UnzipGroups {
  static constexpr int lane(int i) { return (i / 4 * 2 + kParity) * 4 + i % 4; }
};

// Transposes a square of kLanes vectors: first its 4 x 4 parts, then their places. Each shuffle is one instruction.
NPU_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (Vec* r = rows; r < rows + kLanes; r += 4) {
    const Vec low[2] = {shuffle<ZipInGroups<1, 0>>(r[0], r[1]), shuffle<ZipInGroups<1, 0>>(r[2], r[3])};
    const Vec high[2] = {shuffle<ZipInGroups<1, 1>>(r[0], r[1]), shuffle<ZipInGroups<1, 1>>(r[2], r[3])};
    r[0] = shuffle<ZipInGroups<2, 0>>(low[0], low[1]);
    r[1] = shuffle<ZipInGroups<2, 1>>(low[0], low[1]);
    r[2] = shuffle<ZipInGroups<2, 0>>(high[0], high[1]);
    r[3] = shuffle<ZipInGroups<2, 1>>(high[0], high[1]);
  }
#pragma GCC unroll 2
  for (int64_t step = 4; step < kLanes; step *= 2) {
    Vec moved[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      const int64_t first = i / 4 * 8 + i % 4;
      moved[i] = shuffle<UnzipGroups<0>>(rows[first], rows[first + 4]);
      moved[i + kLanes / 2] = shuffle<UnzipGroups<1>>(rows[first], rows[first + 4]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) {
      rows[i] = moved[i];
    }
  }
}

// Lane i of the result is lane `lanes[i]` of a and b, numbered consecutively and modulo their count.
NPU_INLINE Vec permute(Vec a, Vec b, Ints lanes) {
#ifdef __clang__
  Vec result;
  for (int64_t i = 0; i < kLanes; ++i) {
    const uint32_t lane = static_cast<uint32_t>(lanes[i]) % (2 * kLanes);
    result[i] = (lane < kLanes ? a : b)[lane % kLanes];
  }
  return result;
#else
  return __builtin_shuffle(a, b, lanes);
#endif
}

// Lane i of the result is lane(i).
template <class Lane>
NPU_INLINE Vec from_lanes(const Lane& lane) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return Vec{lane(kLane)...};
  }(std::make_index_sequence<kLanes>());
}

NPU_INLINE Vec gather(const float* base, const int32_t* offsets) {
  return from_lanes([=](int64_t i) { return base[offsets[i]]; });
}

// The low (0) or high (1) half of the lanes.
template <int kHalf>
NPU_INLINE Doubles to_doubles(Vec v) {
#ifdef __AVX512F__
  return _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(v, kHalf));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(v, kHalf));
#else
  return Doubles{v[2 * kHalf], v[2 * kHalf + 1]};
#endif
}

}  // namespace
}  // namespace torch_npu::kernels
