#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// The first k columns of each row in a stable descending sort, which puts NaN first. Matrices are contiguous.
struct BestColumns {
  // Each candidate may pass all k before it, so more are better found by sorting.
  static constexpr int64_t kMaxK = 64;

  int64_t rows;
  int64_t columns;
  int64_t k;  // from 1 to `columns`
  const float* scores;
  int64_t* out;  // [rows, k]
};

}  // namespace torch_npu::kernels
