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

// A multiply-add is about this many times cheaper than streaming an element, which is parallel_for's unit of cost.
constexpr int64_t kProductsPerElement = 8;

constexpr int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

// Room for whole vectors, in an odd number of cache lines, so that rows do not compete for the same cache sets.
constexpr int64_t padded_stride(int64_t floats) { return round_up(floats, 32) + 16; }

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
    const auto place = static_cast<uint64_t>(position);  // so that dividing is a shift
    return line * line_stride + static_cast<int64_t>(place / kRun) * run_stride + static_cast<int64_t>(place % kRun);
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

// Calls put(row, column, vector, count) for each vector of the rows of a block, counted from its corner. Lanes from
// `count` on are zero. Lines are short here, so the hardware would not fetch ahead by itself.
template <class T, class Put>
NPU_INLINE void visit_block(const Lines<T> from, const Block block, const Put put) {
  if (!from.transposed) {
    for (int64_t row = 0; row < block.rows; ++row) {
      for_each_vector(block.columns, [&](int64_t column, int64_t count) {
        from.prefetch(block.first_row + row + 8, block.first_column + column);
        put(row, column, load(from.at(block.first_row + row, block.first_column + column), count), count);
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
          put(row + i, column, square[i], columns);
        }
      }
    });
  });
}

// Widened floats. A left operand, and the sums, are rows `stride` apart and padded to whole vectors. A right operand
// has `stride` rows of kTileColumns floats for each kTileColumns of its columns. The stride may be a constant type.
template <class Stride = int64_t>
struct Panel {
  float* row(int64_t index) const { return data + index * stride; }
  float at(int64_t index, int64_t column) const { return row(index)[column]; }
  Panel from(int64_t index) const { return {row(index), stride}; }
  Lines<float> matrix(bool transposed) const { return {{data, transposed, 0, stride}, 0}; }

  float* data;
  Stride stride;
};

// A left operand whose columns are `stride` apart.
struct TransposedPanel {
  float at(int64_t index, int64_t column) const { return data[column * stride + index]; }

  const float* data;
  int64_t stride;
};

template <class T, class Stride>
[[gnu::noinline, gnu::flatten]] void widen_left(const Lines<T>& from, const Block& block, Panel<Stride> to) {
  visit_block(from, block,
              [=](int64_t row, int64_t column, Vec v, int64_t /*count*/) { store(to.row(row) + column, v); });
}

template <class T, class Stride>
[[gnu::noinline, gnu::flatten]] void widen_right(const Lines<T>& from, const Block& block, Panel<Stride> to) {
  visit_block(from, block, [=](uint64_t row, uint64_t column, Vec v, int64_t /*count*/) {
    store(to.data + (column / kTileColumns * to.stride + row) * kTileColumns + column % kTileColumns, v);
  });
}

template <int64_t kRows, int64_t kVectors, class Left>
NPU_INLINE void multiply_tile(const Left a, const float* b, int64_t depth, const Panel<> sums, bool add) {
  Vec tile[kRows][kVectors] = {};
#pragma GCC unroll 12
  for (int64_t i = 0; i < kRows; ++i) {
    __builtin_prefetch(sums.row(i), 1);
  }
#pragma GCC unroll 4
  for (int64_t p = 0; p < depth; ++p) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < kRows; ++i) {
      const Vec left = splat(a.at(i, p));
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
      float* to = sums.row(i) + j * kLanes;
      store(to, add ? load(to) + tile[i][j] : tile[i][j]);
    }
  }
}

struct Strip {
  int64_t rows;  // at most kTileRows
  int64_t columns;
  int64_t depth;
};

// Writes a @ b to the sums, or adds it.
template <class Left, class Stride>
[[gnu::noinline, gnu::flatten]] void multiply_strip(const Left a, const Panel<Stride> b, const Strip strip,
                                                    const Panel<> sums, bool add) {
  with_constant<kTileRows>(strip.rows, [&](auto rows) {
    for (int64_t column = 0; column < strip.columns; column += kTileColumns) {
      with_constant<kTileVectors>(divide_up(strip.columns - column, kLanes), [&](auto vectors) {
        multiply_tile<rows, vectors>(a, b.row(column), strip.depth, {sums.data + column, sums.stride}, add);
      });
    }
  });
}

// Scales the sums of a block of matrix `index`, adds the addend, and rounds them into the output.
template <class T>
[[gnu::noinline, gnu::flatten]] void finish_block(const Gemm& task, int64_t index, const Block& block, Panel<> sums) {
  const float alpha = task.alpha;
  const float beta = task.beta;
  for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row, sums = sums.from(1)) {
    const Output<T> out(static_cast<T*>(task.out) + (index * task.m + row) * task.n + block.first_column, 0);
    if (task.addend.data == nullptr) {
      map(block.columns, out, [=](Vec sum) { return alpha * sum; }, sums.data);
    } else {
      const T* addend = Lines<T>(task.addend, index).at(row, block.first_column);
      map(block.columns, out, [=](Vec sum, Vec term) { return alpha * sum + beta * term; }, sums.data, addend);
    }
  }
}

}  // namespace
}  // namespace torch_npu::kernels
