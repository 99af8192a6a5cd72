// The two products of attention for so few rows that reading the cache is the work, as in decoding. Keys and values
// are read where they lie and widened in registers.
//
// Memory is fastest when a few long stretches are read side by side, and slow to give one head of each position alone.
// So a block of keys is cut into equal streams. A step takes the next position of each, and visits its heads in turn.
#pragma once

#include "kernels/cpu/attention_core.h"

namespace torch_npu::kernels {
namespace {

constexpr int64_t kThinRows = 4;    // in a tile
constexpr int64_t kThinKeys = 120;  // in a block: streams a power of two apart would share sets of the caches
constexpr int64_t kThinHeads = 8;   // their queries or sums fill half the first-level cache

// How far apart the heads' rows are in the workspace: whole tiles of 1, 2 or 4.
constexpr int64_t thin_pitch(int64_t rows) { return rows <= 2 ? rows : round_up(rows, kThinRows); }

// Lane i is the sum of the lanes of vectors[i].
NPU_INLINE Vec sum_each(Vec (&vectors)[kLanes]) {
  const auto fold = [&]<class Low, class High>(int64_t pairs) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < pairs; ++i) {
      vectors[i] = shuffle<Low>(vectors[2 * i], vectors[2 * i + 1]) + shuffle<High>(vectors[2 * i], vectors[2 * i + 1]);
    }
  };
  fold.operator()<ZipInGroups<1, 0>, ZipInGroups<1, 1>>(kLanes / 2);
  fold.operator()<ZipInGroups<2, 0>, ZipInGroups<2, 1>>(kLanes / 4);
  fold.operator()<UnzipGroups<0>, UnzipGroups<1>>(kLanes / 8);
  fold.operator()<UnzipGroups<0>, UnzipGroups<1>>(kLanes / 16);
  return vectors[0];
}

// Keeps GCC from loading a vector again for each use, when loads are what limits the loop.
NPU_INLINE Vec in_register(Vec v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// One head of one position of each stream. Sizes are whole vectors.
template <class T, int64_t kStreams>
struct Visit {
  const T* rows[kStreams];
  int64_t size;
  int64_t spread;  // keys from one stream to the next
  int64_t count;   // streams that have not ended; the others repeat a row
  int64_t ahead;   // bytes to the row to fetch meanwhile
};

// scores[i, j * spread] = queries[i] . keys[j]
template <int64_t kRows, class T>
NPU_INLINE void multiply_keys(const Panel<> queries, const Visit<T, kLanes / kRows>& keys, const Panel<> scores) {
  constexpr int64_t kKeys = kLanes / kRows;
  Vec sums[kLanes] = {};
  const auto step = [&](int64_t column) {
    Vec left[kRows];
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRows; ++i) {
      left[i] = in_register(load(queries.row(i) + column));
    }
#pragma GCC unroll 16
    for (int64_t j = 0; j < kKeys; ++j) {
      const Vec each = load(keys.rows[j] + column);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i) {
        sums[i * kKeys + j] += left[i] * each;
      }
    }
  };
  constexpr int64_t kLine = 64 / sizeof(T);
  int64_t column = 0;
  for (; column + kLine <= keys.size; column += kLine) {
    for (const T* row : keys.rows) {
      prefetch_ahead(row + column, keys.ahead);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kLine; i += kLanes) {
      step(column + i);
    }
  }
#pragma GCC unroll 1
  for (; column < keys.size; column += kLanes) {
    step(column);
  }
  float products[kLanes];
  store(products, sum_each(sums));
#pragma GCC unroll 16
  for (int64_t i = 0; i < kLanes; ++i) {
    scores.row(i / kKeys)[i % kKeys * keys.spread] = products[i];
  }
}

// Enough to pay for loading and storing the sums.
constexpr int64_t kValueStreams = 8;

template <int64_t kRows, int64_t kVectors, class T>
NPU_INLINE void add_value_columns(const Panel<> weights, const Visit<T, kValueStreams>& values, int64_t column,
                                  const Panel<> sums) {
  Vec tile[kRows][kVectors];
  const auto for_each_sum = [&](const auto& body) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      body(tile[i / kVectors][i % kVectors], sums.row(i / kVectors) + column + i % kVectors * kLanes);
    }
  };
  for_each_sum([](Vec& sum, const float* from) { sum = load(from); });
  int64_t stream = 0;
  do {
    const T* row = values.rows[stream] + column;
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors; ++j) {
      if (j * kLanes * sizeof(T) % 64 == 0) {
        prefetch_ahead(row + j * kLanes, values.ahead);
      }
      const Vec each = load(row + j * kLanes);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kRows; ++i) {
        tile[i][j] += weights.at(i, stream * values.spread) * each;
      }
    }
  } while (++stream < values.count);
  for_each_sum([](const Vec& sum, float* to) { store(to, sum); });
}

// sums[i] += weights[i, j * spread] * values[j]
template <int64_t kRows, class T>
NPU_INLINE void add_values(const Panel<> weights, const Visit<T, kValueStreams>& values, const Panel<> sums) {
  constexpr int64_t kVectors = kRows <= 2 ? 4 : 2;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= values.size; column += kVectors * kLanes) {
    add_value_columns<kRows, kVectors>(weights, values, column, sums);
  }
  for (; column < values.size; column += kLanes) {
    add_value_columns<kRows, 1>(weights, values, column, sums);
  }
}

// A block of keys for `heads` key heads from `first` on. In a panel, each has thin_pitch(rows) rows.
struct ThinBlock {
  // scores = queries @ keys^T
  void multiply(const Panel<> queries, const Panel<> scores) const {
    with_constant<kThinRows>(rows, [&](auto height) {
      constexpr int64_t kRows = thin_pitch(height);
      walk<kLanes / kRows>(in.key, in.key_tail, [=](int64_t top, int64_t key, const auto& visit) {
        multiply_keys<kRows>(queries.from(top), visit, {scores.row(top) + key, scores.stride});
      });
    });
  }

  // sums += weights @ values
  void add(const Panel<> weights, const Panel<> sums) const {
    with_constant<kThinRows>(rows, [&](auto height) {
      walk<kValueStreams>(in.value, {}, [=](int64_t top, int64_t key, const auto& visit) {
        add_values<decltype(height)::value>({weights.row(top) + key, weights.stride}, visit, sums.from(top));
      });
    });
  }

  template <int64_t kStreams, class Tile>
  void walk(const Cache& cache, const Cache& tail, const Tile& tile) const {
    if (is_quantized(cache) || tail.size > 0 || cache.size % kLanes != 0) {
      return walk_as<float, kStreams, /*kWidens=*/true>(cache, tail, tile);
    }
    with_element_type(in.dtype, [&]<class T>(T) { walk_as<T, kStreams, false>(cache, tail, tile); });
  }

  // Calls tile(its first row, the first stream's key, visit) for each visit and each tile of rows.
  template <class T, int64_t kStreams, bool kWidens, class Tile>
  [[gnu::noinline, gnu::flatten]] void walk_as(const Cache& cache, const Cache& tail, const Tile tile) const {
    const void* starts[kThinKeys];
    const void* tails[kThinKeys];
    first.find(cache, keys, starts);
    if (tail.size > 0) {
      first.find(tail, keys, tails);
    }
    const int64_t bytes = element_bytes(in, cache);
    int64_t aheads[kThinHeads];
    for (int64_t head = 0; head < heads; ++head) {
      constexpr int64_t kFetchAhead = 768;  // bytes of each stream
      const int64_t later = head + divide_up(kFetchAhead, larger<int64_t>(cache.size * bytes, 1));
      aheads[head] =
          bytes * (later / heads * cache.heads.position_stride + (later % heads - head) * cache.heads.head_stride);
    }
    const int64_t spread = divide_up(keys.size(), kStreams);
    for (int64_t step = 0; step < spread; ++step) {
      const int64_t count = smaller(kStreams, divide_up(keys.size() - step, spread));
      for (int64_t head = 0; head < heads; ++head) {
        Visit<T, kStreams> visit{
            {}, round_up(cache.size + tail.size, kLanes), spread, count, kWidens ? 0 : aheads[head]};
        for (int64_t j = 0; j < kStreams; ++j) {
          const int64_t key = step + smaller(j, count - 1) * spread;
          const auto row_in = [&](const Cache& part, const void* start) -> const void* {
            return static_cast<const char*>(start) + head * part.heads.head_stride * element_bytes(in, part);
          };
          if constexpr (kWidens) {
            float* row = widened.row(j);
            first.later(head).widen_one(cache, keys.begin + key, row_in(cache, starts[key]), aheads[head], row);
            if (tail.size > 0) {
              first.later(head).widen_one(tail, keys.begin + key, row_in(tail, tails[key]), 0, row + cache.size);
              store(row + cache.size + tail.size, Vec{});  // the tail's own padding may end short of a whole vector
            }
            visit.rows[j] = row;
          } else {
            visit.rows[j] = static_cast<const T*>(starts[key]) + head * cache.heads.head_stride;
          }
        }
        for (int64_t top = 0; top < rows; top += kThinRows) {
          tile(head * thin_pitch(rows) + top, step, visit);
        }
      }
    }
  }

  const AttentionInputs& in;
  const KeyHead& first;
  int64_t heads;
  int64_t rows;
  Span keys;        // at most kThinKeys
  Panel<> widened;  // a row for each stream, for a cache that cannot be read as it is
};

}  // namespace
}  // namespace torch_npu::kernels
