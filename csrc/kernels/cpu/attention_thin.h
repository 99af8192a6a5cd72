// The two products of attention for so few rows that reading the cache is the work, as in decoding. Keys and values
// are read where they lie and widened in registers. Pages defeat the hardware's prefetcher, so each product fetches
// rows of the next block. Sizes are whole vectors.
#pragma once

#include "kernels/cpu/gemm_core.h"

namespace torch_npu::kernels {
namespace {

constexpr int64_t kThinRows = 4;

// Lane i is the sum of the lanes of vectors[i].
NPU_INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  const auto fold = [&]<class Low, class High>(int64_t count) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count / 2; ++i) {
      vectors[i] = shuffle<Low>(vectors[2 * i], vectors[2 * i + 1]) + shuffle<High>(vectors[2 * i], vectors[2 * i + 1]);
    }
  };
  fold.operator()<ZipInGroups<1, 0>, ZipInGroups<1, 1>>(kLanes);
  fold.operator()<ZipInGroups<2, 0>, ZipInGroups<2, 1>>(kLanes / 2);
  fold.operator()<UnzipGroups<0>, UnzipGroups<1>>(kLanes / 4);
  fold.operator()<UnzipGroups<0>, UnzipGroups<1>>(kLanes / 8);
  return vectors[0];
}

// Rows of a cache, and those to fetch meanwhile. Both lists are padded to a multiple of kLanes.
struct CacheRows {
  const void* const* starts;
  int64_t count;
  int64_t size;
  const void* const* upcoming;
  int64_t upcoming_bytes;

  NPU_INLINE void fetch(int64_t index) const {
    for (int64_t line = 0; line < upcoming_bytes; line += 64) {
      prefetch_ahead(upcoming[index], line);
    }
  }
};

// scores = queries @ keys^T, for 1, 2 or 4 rows.
template <int64_t kRows, class T>
[[gnu::noinline, gnu::flatten]] void multiply_keys(const Panel<> queries, const CacheRows keys, const Panel<> scores) {
  constexpr int64_t kKeys = kLanes / kRows;
  for (int64_t key = 0; key < keys.count; key += kKeys) {
    for (int64_t j = 0; j < kKeys; ++j) {
      keys.fetch(key + j);
    }
    Vec sums[kLanes] = {};
    for (int64_t column = 0; column < keys.size; column += kLanes) {
#pragma GCC unroll 16
      for (int64_t j = 0; j < kKeys; ++j) {
        const Vec each = load(static_cast<const T*>(keys.starts[key + j]) + column);
#pragma GCC unroll 4
        for (int64_t i = 0; i < kRows; ++i) {
          sums[i * kKeys + j] += load(queries.row(i) + column) * each;
        }
      }
    }
    float products[kLanes];
    store(products, sum_each(sums));
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
      std::memcpy(scores.row(i) + key, products + i * kKeys, kKeys * sizeof(float));
    }
  }
}

struct Progress {
  int64_t done = 0;
  int64_t fetched = 0;
};

template <int64_t kRows, int64_t kVectors, class T>
NPU_INLINE void add_value_columns(const Panel<> weights, const CacheRows values, int64_t column, const Panel<> sums,
                                  Progress& progress) {
  Vec tile[kRows][kVectors] = {};
  for (int64_t key = 0; key < values.count; ++key) {
    // The rows to fetch are spread evenly over all the passes.
    if (progress.done += kVectors* kLanes; progress.done >= values.size) {
      progress.done -= values.size;
      values.fetch(progress.fetched++);
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors; ++j) {
      const Vec each = load(static_cast<const T*>(values.starts[key]) + column + j * kLanes);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i) {
        tile[i][j] += weights.row(i)[key] * each;
      }
    }
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors; ++j) {
      float* to = sums.row(i) + column + j * kLanes;
      store(to, load(to) + tile[i][j]);
    }
  }
}

// sums += weights @ values
template <int64_t kRows, class T>
[[gnu::noinline, gnu::flatten]] void add_values(const Panel<> weights, const CacheRows values, const Panel<> sums) {
  constexpr int64_t kVectors = kRows <= 2 ? 4 : 2;
  Progress progress;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= values.size; column += kVectors * kLanes) {
    add_value_columns<kRows, kVectors, T>(weights, values, column, sums, progress);
  }
  for (; column < values.size; column += kLanes) {
    add_value_columns<kRows, 1, T>(weights, values, column, sums, progress);
  }
}

}  // namespace
}  // namespace torch_npu::kernels
