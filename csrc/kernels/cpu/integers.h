// Moving int8 and int4 elements in and out of vectors. Two int4 share a byte, the first in its low half.
#pragma once

#include "kernels/cpu/load_store.h"

namespace torch_npu::kernels {
namespace {

using Bytes = int8_t __attribute__((vector_size(kLanes)));

// Touches only the first `bytes`. The rest of the result is zero.
template <class V>
NPU_INLINE V load_bytes(const void* from, int64_t bytes = sizeof(V)) {
  if (bytes == sizeof(V)) {
    V whole;
    std::memcpy(&whole, from, sizeof(V));
    return whole;
  }
  V padded{};
  std::memcpy(&padded, from, bytes);
  return padded;
}

NPU_INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

NPU_INLINE Ints load_int8(const int8_t* from, int64_t count) {
#ifdef __AVX512F__
  return bit_cast<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load_bytes<__m128i>(from, count)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bytes<int64_t>(from, count))));
#else
  return __builtin_convertvector(load_bytes<Bytes>(from, count), Ints);
#endif
}

// `count` is even. Each lane takes the word that holds its element, and shifts that to the top and back.
NPU_INLINE Ints load_int4(const int8_t* from, int64_t count) {
  using Word = std::conditional_t<kLanes == 16, uint64_t, std::conditional_t<kLanes == 8, uint32_t, uint16_t>>;
  const uint64_t word = load_bytes<Word>(from, count / 2);
  const Bits lanes = bit_cast<Bits>(lane_numbers());
  Bits words = Bits{} + static_cast<uint32_t>(word);
  if constexpr (kLanes == 16) {
    words = lanes < 8U ? words : Bits{} + static_cast<uint32_t>(word >> 32U);
  }
  return bit_cast<Ints>(words << (28U - 4U * (lanes % 8U))) >> 28;  // NOLINT(bugprone-signed-bitwise)
}

// `count` elements of a line, from an even position.
template <bool kInt4>
NPU_INLINE Vec load_integers(const int8_t* line, uint64_t position, int64_t count) {
  return to_floats(kInt4 ? load_int4(line + position / 2, count) : load_int8(line + position, count));
}

// Rounds to nearest even within [low, high], and keeps the low byte. NaN becomes 0.
NPU_INLINE Bytes round_to_bytes(Vec v, float low, float high) {
  v = v == v ? v : Vec{};  // NOLINT(misc-redundant-expression)
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
  const Bits bits = bit_cast<Bits>(at_most(at_least(v, low), high) + 0x1.8p23F);
  // GCC would narrow the lanes one by one.
#ifdef __AVX512F__
  return bit_cast<Bytes>(_mm512_maskz_cvtepi32_epi8(0xffff, bit_cast<__m512i>(bits)));
#elif defined(__AVX2__)
  const __m256i halves = _mm256_shuffle_epi8(bit_cast<__m256i>(bits), _mm256_set1_epi32(0x0c080400));
  const __m128i joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return bit_cast<Bytes>(_mm_cvtsi128_si64(joined));
#else
  return __builtin_convertvector(bits, Bytes);
#endif
}

NPU_INLINE void store_int8(int8_t* to, Bytes v, int64_t count) { std::memcpy(to, &v, count); }

// `count` is even.
NPU_INLINE void store_int4(int8_t* to, Bytes v, int64_t count) {
  // Padded to 16 bytes, so that one form serves every instruction set.
  using Pairs = uint16_t __attribute__((vector_size(16)));
  using Packed = uint8_t __attribute__((vector_size(8)));
  const auto pairs = load_bytes<Pairs>(&v, sizeof(v));
  const Packed packed = __builtin_convertvector((pairs & 0x0fU) | (pairs >> 4U & 0xf0U), Packed);
  std::memcpy(to, &packed, count / 2);
}

}  // namespace
}  // namespace torch_npu::kernels
