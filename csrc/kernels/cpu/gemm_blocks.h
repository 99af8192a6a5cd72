// The output is cut into blocks, each of which one thread computes alone. Every element is summed in the same order
// whatever the cut, so results do not depend on the thread count.
#pragma once

#include "kernels/cpu/gemm_core.h"

namespace torch_npu::kernels {
namespace {

// A tile's rows of a stay in the first-level cache at this depth, beside the columns of b that stream through it.
constexpr int64_t kDepth = 256;
using OperandPanel = Panel<std::integral_constant<int64_t, padded_stride(kDepth)>>;

// A right panel this wide takes 200 KiB, and stays in the second-level cache while each strip of a passes over it.
constexpr int64_t kPanelColumns = 192;

// Each block widens its own share of a and b. At this size that is 2% of its time, and its sums take 2 MiB.
constexpr int64_t kMaxBlockRows = 600;
constexpr int64_t kMaxBlockColumns = 5 * kPanelColumns;

class Grid {
 public:
  // Adds cuts, each time across the longer side, while too_few(blocks) and until the blocks are small.
  template <class TooFew>
  Grid(const Gemm& task, const TooFew& too_few)
      : m_(task.m), n_(task.n), down_(divide_up(m_, kMaxBlockRows)), across_(divide_up(n_, kMaxBlockColumns)) {
    while (too_few(count()) && larger(m_ / down_, n_ / across_) > 64) {
      ++(m_ / down_ > n_ / across_ ? down_ : across_);
    }
  }

  int64_t count() const { return down_ * across_; }
  int64_t max_rows() const { return divide_up(divide_up(m_, kTileRows), down_) * kTileRows; }
  int64_t max_columns() const { return divide_up(divide_up(n_, kTileColumns), across_) * kTileColumns; }

  Block block(int64_t index) const {
    const int64_t row = index % down_;
    const int64_t column = index / down_;
    const int64_t first_row = cut(m_, kTileRows, row, down_);
    const int64_t first_column = cut(n_, kTileColumns, column, across_);
    return {first_row, cut(m_, kTileRows, row + 1, down_) - first_row, first_column,
            cut(n_, kTileColumns, column + 1, across_) - first_column};
  }

 private:
  static int64_t cut(int64_t size, int64_t tile, int64_t part, int64_t parts) {
    return smaller(size, divide_up(size, tile) * part / parts * tile);
  }

  int64_t m_;
  int64_t n_;
  int64_t down_;
  int64_t across_;
};

struct Workspace {
  OperandPanel left;
  OperandPanel right;
  Panel<> sums;
};

// A workspace for each thread of a parallel_for over `count` items, for blocks and depths up to the given ones.
class Workspaces {
 public:
  Workspaces(int64_t count, int64_t rows, int64_t columns, int64_t k)
      : sums_stride_(padded_stride(columns)),
        left_(count, rows * padded_stride(kDepth)),
        right_(count, smaller(kPanelColumns, columns) * padded_stride(kDepth)),
        sums_(count, (k > kDepth ? rows : kTileRows) * sums_stride_) {}

  Workspace mine() const { return {{left_.mine(), {}}, {right_.mine(), {}}, {sums_.mine(), sums_stride_}}; }

 private:
  int64_t sums_stride_;
  PerThread<float> left_;
  PerThread<float> right_;
  PerThread<float> sums_;
};

// Calls finish(part, sums) for each part of the block as its sums are completed.
template <class T, class Finish>
void multiply_block(const Gemm& task, int64_t index, const Block block, const Workspace space, const Finish& finish) {
  const Lines<T> a(task.a, index);
  const Lines<T> b(task.b, index);
  // Equal steps, so that no last one is too shallow to pay for its pass over the sums.
  const int64_t step = round_up(divide_up(task.k, divide_up(task.k, kDepth)), kRun);
  for (int64_t p = 0; p < task.k; p += step) {
    const int64_t depth = smaller(step, task.k - p);
    widen_left(a, {block.first_row, block.rows, p, depth}, space.left);
    for (int64_t j = 0; j < block.columns; j += kPanelColumns) {
      const int64_t columns = smaller(kPanelColumns, block.columns - j);
      widen_right(b, {p, depth, block.first_column + j, columns}, space.right);
      for (int64_t i = 0; i < block.rows; i += kTileRows) {
        const int64_t rows = smaller(kTileRows, block.rows - i);
        const Panel<> sums{task.k > kDepth ? space.sums.row(i) + j : space.sums.data, space.sums.stride};
        multiply_strip(space.left.from(i), space.right, {rows, columns, depth}, sums, /*add=*/p > 0);
        if (p + depth == task.k) {
          finish(Block{block.first_row + i, rows, block.first_column + j, columns}, sums);
        }
      }
    }
  }
}

}  // namespace
}  // namespace torch_npu::kernels
