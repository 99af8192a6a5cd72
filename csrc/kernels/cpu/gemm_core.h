// The parts of a matrix product: widening blocks into float panels, the register tile, and rounding the sums.
#pragma once

#include "kernels/cpu/skeleton.h"
#include "kernels/gemm.h"

namespace torch_npu::kernels {
namespace {

// A tile's sums take three quarters of the registers, which leaves room for a row of b and an element of a.
#ifdef __aarch64__
constexpr int64_t kTileVectors = 4;
#else
constexpr int64_t kTileVectors = 2;
#endif
constexpr int64_t kTileRows = kIsa == Isa::kAvx512 ? 12 : 6;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// A tile's rows of a stay in the first-level cache at this depth, beside the columns of b that stream through it.
constexpr int64_t kDepth = 256;

// The row stride of a widened block of a. The spare cache line keeps rows from competing for the same cache sets.
constexpr int64_t kPanelStride = kDepth + 16;

NPU_INLINE int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

// Calls body(std::integral_constant<int64_t, count>) for a count from 1 to kMax.
template <int64_t kMax, class Body>
NPU_INLINE void with_constant(int64_t count, const Body& body) {
  if (kMax == 1 || count >= kMax) {
    body(std::integral_constant<int64_t, kMax>());
  } else if constexpr (kMax > 1) {
    with_constant<kMax - 1>(count, body);
  }
}

// One matrix of a batch. A vector must not straddle two runs, unless they are neighbours.
template <class T>
struct Lines {
  Lines(const Matrix& matrix, int64_t index)
      : data(static_cast<const T*>(matrix.data) + index * matrix.batch_stride),
        line_stride(matrix.line_stride),
        run_stride(matrix.run_stride),
        transposed(matrix.transposed) {}

  NPU_INLINE int64_t offset(int64_t line, int64_t position) const {
    return line * line_stride + (position >> 4) * run_stride + (position & (kRun - 1));
  }

  NPU_INLINE const T* at(int64_t line, int64_t position) const { return data + offset(line, position); }

  // The element need not exist.
  NPU_INLINE void prefetch(int64_t line, int64_t position) const {
    prefetch_ahead(data, offset(line, position) * int64_t{sizeof(T)});
  }

  const T* data;
  int64_t line_stride;
  int64_t run_stride;
  bool transposed;
};

struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

// Widens a block of a matrix. The vector that starts at (row, column) of the block goes to place(row, column), and the
// last one of a row is padded with zeros. Lines are short here, so the hardware would not fetch ahead by itself.
template <class T, class Place>
NPU_INLINE void widen_block(const Lines<T> from, const Block block, const Place place) {
  if (!from.transposed) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for_each_vector(block.columns, [&](int64_t column, int64_t count) {
        from.prefetch(block.first_row + row + 8, block.first_column + column);
        store(place(row, column), load(from.at(block.first_row + row, block.first_column + column), count));
      });
    }
    return;
  }
  for_each_vector(block.columns, [&](int64_t column, int64_t columns) {
    for_each_vector(block.rows, [&](int64_t row, int64_t rows) {
      const T* corner = from.at(block.first_column + column, block.first_row + row);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = i < columns ? load(corner + i * from.line_stride, rows) : Vec{};
        if (row % (64 / sizeof(T)) == 0) {
          prefetch_ahead(corner, (kLanes + i) * from.line_stride * int64_t{sizeof(T)});
        }
      }
      transpose(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) {
        if (i < rows) {
          store(place(row + i, column), square[i]);
        }
      }
    });
  });
}

// a: rows of kPanelStride floats.
template <class T>
[[gnu::noinline, gnu::flatten]] void widen_left(const Lines<T>& from, const Block& block, float* panel) {
  widen_block(from, block, [=](int64_t row, int64_t column) { return panel + row * kPanelStride + column; });
}

// b: for each kTileColumns columns, kPanelStride rows of that many floats.
template <class T>
[[gnu::noinline, gnu::flatten]] void widen_right(const Lines<T>& from, const Block& block, float* panel) {
  widen_block(from, block, [=](uint64_t row, uint64_t column) {
    return panel + (column / kTileColumns * kPanelStride + row) * kTileColumns + column % kTileColumns;
  });
}

// Where a product of panels goes: `stride` floats a row, padded to whole vectors.
struct Sums {
  float* data;
  int64_t stride;
  bool accumulate;
};

template <int64_t kRows, int64_t kVectors>
NPU_INLINE void multiply_tile(const float* a, const float* b, int64_t depth, const Sums sums) {
  Vec tile[kRows][kVectors] = {};
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows; ++i) {
    __builtin_prefetch(sums.data + i * sums.stride, 1);
  }
#pragma GCC unroll 4
  for (int64_t p = 0; p < depth; ++p) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < kRows; ++i) {
      const Vec left = splat(a[i * kPanelStride + p]);
#pragma GCC unroll 4
      for (int64_t j = 0; j < kVectors; ++j) {
        tile[i][j] += left * load(b + p * kTileColumns + j * kLanes);
      }
    }
  }
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < kVectors; ++j) {
      float* to = sums.data + i * sums.stride + j * kLanes;
      store(to, sums.accumulate ? load(to) + tile[i][j] : tile[i][j]);
    }
  }
}

// Up to kTileRows rows of a left panel, times a right panel.
[[gnu::noinline, gnu::flatten]] inline void multiply_strip(const float* a, int64_t rows, const float* b,
                                                           int64_t columns, int64_t depth, const Sums sums) {
  with_constant<kTileRows>(rows, [&](auto tile_rows) {
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      with_constant<kTileVectors>(divide_up(columns - column, kLanes), [&](auto vectors) {
        multiply_tile<tile_rows, vectors>(a, b + column * kPanelStride, depth,
                                          {sums.data + column, sums.stride, sums.accumulate});
      });
    }
  });
}

// Scales the sums of a block of matrix `index`, adds the addend, and rounds them into the output.
template <class T>
[[gnu::noinline, gnu::flatten]] void finish_block(const Gemm& task, int64_t index, const Block& block,
                                                  const float* sums, int64_t stride) {
  const float alpha = task.alpha;
  const float beta = task.beta;
  for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row, sums += stride) {
    const Output<T> out(static_cast<T*>(task.out) + (index * task.m + row) * task.n + block.first_column, 0);
    if (task.addend.data == nullptr) {
      map(block.columns, out, [=](Vec sum) { return alpha * sum; }, sums);
    } else {
      const T* addend = Lines<T>(task.addend, index).at(row, block.first_column);
      map(block.columns, out, [=](Vec sum, Vec term) { return alpha * sum + beta * term; }, sums, addend);
    }
  }
}

}  // namespace
}  // namespace torch_npu::kernels
