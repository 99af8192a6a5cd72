// A word holds two neighbours in k as int16, and one instruction multiplies two such pairs and adds the products. The
// instruction that multiplies bytes would do twice the work, but it saturates.
#include "kernels/cpu/quant_gemm_core.h"

namespace torch_npu::kernels {
namespace {

// `count` bytes, as half as many pairs.
NPU_INLINE Bits load_pairs(const int8_t* from, int64_t count) {
#ifdef __AVX512F__
  return bit_cast<Bits>(_mm512_cvtepi8_epi16(load_bytes<__m256i>(from, count)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_cvtepi8_epi16(load_bytes<__m128i>(from, count)));
#else
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  using Wide = int16_t __attribute__((vector_size(4 * kLanes)));
  return bit_cast<Bits>(__builtin_convertvector(load_bytes<Narrow>(from, count), Wide));
#endif
}

// The pairs (first[i], second[i]).
NPU_INLINE Bits zip_pairs(const int8_t* first, const int8_t* second, int64_t count) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto bytes = [=](const int8_t* from) { return _mm_cvtsi64_si128(load_bytes<int64_t>(from, count)); };
  return bit_cast<Bits>(_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes(first), bytes(second))));
#else
  return (bit_cast<Bits>(load_int8(first, count)) & 0xffffU) | bit_cast<Bits>(load_int8(second, count)) << 16U;
#endif
}

NPU_INLINE Bits dot_pairs(Bits a, Bits b) {
#ifdef __AVX512F__
  return bit_cast<Bits>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
#elif defined(__AVX2__)
  return bit_cast<Bits>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif defined(__x86_64__)
  return bit_cast<Bits>(_mm_madd_epi16(bit_cast<__m128i>(a), bit_cast<__m128i>(b)));
#else
  const auto x = bit_cast<int16x8_t>(a);
  const auto y = bit_cast<int16x8_t>(b);
  return bit_cast<Bits>(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#endif
}

// Sums are unsigned, so that they may wrap.
template <bool kVnni>
struct Pairs {
  using Words = Bits;
  static constexpr int64_t kPerWord = 2;
  static constexpr int64_t kMaxDotRows = 32;

  NPU_INLINE const int8_t* address(int64_t line, int64_t position) const {
    return matrix.data + line * matrix.line_bytes + position;
  }

  NPU_INLINE Bits left(int64_t row, int64_t p, int64_t count) const { return load_pairs(a + row * k + p, count); }

  NPU_INLINE Bits along(int64_t p, int64_t column, int64_t /*group*/, int64_t count) const {
    return load_pairs(address(column, p), count);
  }

  // An odd last row is paired with itself, and meets a zero of a.
  NPU_INLINE Bits across(int64_t p, int64_t column, int64_t /*group*/, int64_t count) const {
    return zip_pairs(address(p, column), address(smaller(p + 1, k - 1), column), count);
  }

  // VNNI does it in one instruction. As assembly, that needs no variant of all the kernels.
  NPU_INLINE static Bits multiply_add(Bits sums, Bits left, Bits right) {
    if constexpr (kVnni) {
#ifdef __AVX512F__
      asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif defined(__AVX2__)
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
#endif
    } else {
      sums += dot_pairs(left, right);
#ifdef __x86_64__
      asm("" : "+v"(sums));  // or the compiler regroups the additions of an unrolled loop, and runs out of registers
#endif
    }
    return sums;
  }

  template <int64_t kRows>
  NPU_INLINE static void multiply_tile(const Panel<> a, const float* b, int64_t depth, const Panel<> sums, bool add) {
    Bits tile[kRows][kTileVectors] = {};
#pragma GCC unroll 2
    for (int64_t p = 0; p < depth; ++p) {
#pragma GCC unroll 12
      for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kTileVectors; ++j) {
          tile[i][j] = multiply_add(tile[i][j], splat_word<Bits>(a.row(i) + p),
                                    load_bytes<Bits>(b + p * kTileColumns + j * kLanes));
        }
      }
    }
#pragma GCC unroll 12
    for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kTileVectors; ++j) {
        float* to = sums.row(i) + j * kLanes;
        store_words(to, add ? load_bytes<Bits>(to) + tile[i][j] : tile[i][j]);
      }
    }
  }

  // Tiles are always whole: past the last column they sum whatever the panel holds, which nothing reads.
  [[gnu::noinline, gnu::flatten]] static void multiply(const Panel<> a, const Panel<> b, const Strip strip,
                                                       const Panel<> sums, bool add) {
    with_constant<kTileRows>(strip.rows, [&](auto rows) {
      for (int64_t column = 0; column < strip.columns; column += kTileColumns) {
        multiply_tile<rows>(a, b.row(column), strip.depth, {sums.data + column, sums.stride}, add);
      }
    });
  }

  const int8_t* a;
  IntegerMatrix matrix;
  int64_t k;
  int64_t group = k;
};

}  // namespace

template <>
void run<kIsa>(const Int8Gemm& task) {
  if (task.vnni) {
    QuantProduct(task, Pairs<kIsa != Isa::kBaseline>{task.a, task.b, task.k}).compute();
  } else {
    QuantProduct(task, Pairs<false>{task.a, task.b, task.k}).compute();
  }
}

}  // namespace torch_npu::kernels
