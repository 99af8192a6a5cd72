// Moving fp32, fp16 and bf16 elements in and out of float vectors. Stores round to nearest even.
#pragma once

#include "kernels/cpu/simd.h"

namespace torch_npu::kernels {
namespace {

NPU_INLINE Bits extend(Shorts v) {
#ifdef __AVX512F__
  return bit_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(v)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(v)));
#else
  return __builtin_convertvector(v, Bits);
#endif
}

NPU_INLINE Vec widen(Vec v, const float* /*type*/) { return v; }
NPU_INLINE Vec narrow(Vec v, const float* /*type*/) { return v; }

NPU_INLINE Vec widen(Shorts v, const BFloat16* /*type*/) {
#ifdef NPU_256_BITS
  // A load fills both halves of a register for free, which leaves one shuffle in place of an extension and a shift.
  const Bits sources = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000U + 0x01008080U;
  return bit_cast<Vec>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bit_cast<__m128i>(v)), bit_cast<__m256i>(sources)));
#else
  return bit_cast<Vec>(extend(v) << 16);
#endif
}

// The bf16 value in the low half of each lane.
NPU_INLINE Bits bfloat16_bits(Vec v) {
  const Bits bits = bit_cast<Bits>(v);
  // Rounding could carry a NaN into infinity or zero, so it becomes all ones.
  const Bits nan = bit_cast<Bits>(v != v);  // NOLINT(misc-redundant-expression)
  return ((bits + 0x7fffU + (bits >> 16 & 1U)) | nan) >> 16;
}

NPU_INLINE Shorts narrow(Vec v, const BFloat16* /*type*/) {
#ifdef NPU_256_BITS
  const auto bits = bit_cast<__m256i>(bfloat16_bits(v));
  return bit_cast<Shorts>(_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#else
  return __builtin_convertvector(bfloat16_bits(v), Shorts);
#endif
}

NPU_INLINE Vec widen(Shorts v, const Half* /*type*/) {
#ifdef __AVX512F__
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(v));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(v));
#elif defined(__aarch64__)
  return vcvt_f32_f16(bit_cast<float16x4_t>(v));
#else
  const Bits bits = extend(v);
  const Bits magnitude = bits & 0x7fffU;
  const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00U ? Bits{} + (224U << 23) : Bits{} + (112U << 23));
  const Vec subnormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Vec) * 0x1p-24F;
  return bit_cast<Vec>((magnitude < 0x400U ? bit_cast<Bits>(subnormal) : normal) | (bits & 0x8000U) << 16);
#endif
}

NPU_INLINE Shorts narrow(Vec v, const Half* /*type*/) {
#ifdef __AVX512F__
  return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<Shorts>(vcvt_f16_f32(v));
#else
  const Bits magnitude = bit_cast<Bits>(abs(v));
  const Bits normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const Bits subnormal = bit_cast<Bits>(abs(v) + 0.5F) - bit_cast<uint32_t>(0.5F);
  const Bits special = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  const Bits result = abs(v) < 0x1p-14F ? subnormal : abs(v) < 65536.0F ? normal : special;
  return __builtin_convertvector(result | (bit_cast<Bits>(v) >> 16 & 0x8000U), Shorts);
#endif
}

template <class T>
using Packed = decltype(narrow(Vec{}, static_cast<const T*>(nullptr)));

template <class T>
NPU_INLINE Vec load(const T* from) {
  Packed<T> packed;
  std::memcpy(&packed, from, sizeof(packed));
  return widen(packed, from);
}

template <class T>
NPU_INLINE void store(T* to, Vec v) {
  const Packed<T> packed = narrow(v, to);
  std::memcpy(to, &packed, sizeof(packed));
}

// A store that bypasses the cache, and so does not first read the line that it overwrites. `to` is aligned to the
// size of the store, and finish_streaming() must come before another thread reads it.
template <class T>
NPU_INLINE void stream(T* to, Vec v) {
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  const Packed<T> packed = narrow(v, to);
  if constexpr (sizeof(packed) == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), bit_cast<__m128i>(packed));
  } else if constexpr (sizeof(packed) == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(packed));
  } else {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), bit_cast<__m512i>(packed));
  }
#else
  store(to, v);
#endif
}

// Two consecutive vectors. To be streamed, `to` is aligned to the size of both.
template <class T>
NPU_INLINE void store_pair(T* to, Vec first, Vec second, bool streaming) {
  if (streaming) {
    stream(to, first);
    stream(to + kLanes, second);
  } else {
    store(to, first);
    store(to + kLanes, second);
  }
}

#ifdef NPU_256_BITS
// One instruction packs both, within each half of the register, and a second puts the quarters in order.
NPU_INLINE void store_pair(BFloat16* to, Vec first, Vec second, bool streaming) {
  const __m256i quarters =
      _mm256_packus_epi32(bit_cast<__m256i>(bfloat16_bits(first)), bit_cast<__m256i>(bfloat16_bits(second)));
  const auto both = bit_cast<Vec>(_mm256_permute4x64_epi64(quarters, 0xd8));
  if (streaming) {
    stream(reinterpret_cast<float*>(to), both);
  } else {
    std::memcpy(to, &both, sizeof(both));
  }
}
#endif

NPU_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// AddressSanitizer sees neither streaming stores nor masked accesses, so its builds use ordinary ones.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define NPU_MASKED_ACCESS
#endif

// Touches only the first `count` elements, at most kLanes. The other lanes are zero.
template <class T>
NPU_INLINE Vec load(const T* from, int64_t count) {
#ifdef NPU_MASKED_ACCESS
  const auto mask = static_cast<__mmask16>((1U << static_cast<unsigned>(count)) - 1);
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return widen(bit_cast<Shorts>(_mm256_maskz_loadu_epi16(mask, from)), from);
  }
#else
  if (count == kLanes) {
    return load(from);
  }
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
#endif
}

template <class T>
NPU_INLINE void store(T* to, Vec v, int64_t count) {
#ifdef NPU_MASKED_ACCESS
  const auto mask = static_cast<__mmask16>((1U << static_cast<unsigned>(count)) - 1);
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, v);
  } else {
    _mm256_mask_storeu_epi16(to, mask, bit_cast<__m256i>(narrow(v, to)));
  }
#else
  if (count == kLanes) {
    return store(to, v);
  }
  T padded[kLanes];
  store(padded, v);
  std::memcpy(to, padded, count * sizeof(T));
#endif
}

// Asks for the line `bytes` further on, which need not exist.
NPU_INLINE void prefetch_ahead(const void* address, int64_t bytes = 4096) {
  const uintptr_t target = reinterpret_cast<uintptr_t>(address) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(target));  // NOLINT(performance-no-int-to-ptr)
}

NPU_INLINE Ints load_ints(const int32_t* from) {
  Ints v;
  std::memcpy(&v, from, sizeof(v));
  return v;
}

NPU_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_ints(kNumbers);
}

// Replaces the lanes from `count` on.
NPU_INLINE Vec keep_first(Vec v, int64_t count, Vec rest = Vec{}) {
  return lane_numbers() < static_cast<int32_t>(count) ? v : rest;
}

}  // namespace
}  // namespace torch_npu::kernels
