#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

constexpr int64_t kRun = 16;

// A batch of matrices, stored as lines: their rows, or their columns if `transposed`. A line is cut into runs of kRun
// neighbouring elements. The runs of a dense matrix follow one another, and those of a FRACTAL_NZ one do not.
struct Matrix {
  const void* data;
  bool transposed;
  int64_t batch_stride;
  int64_t line_stride;
  int64_t run_stride = kRun;
};

// out = alpha * a @ b + beta * addend, summed in float and rounded once. Every size is at least 1.
struct Gemm {
  Dtype dtype;
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix a;       // [m, k], dense
  Matrix b;       // [k, n]
  Matrix addend;  // [m, n], dense and not transposed; its data may be null
  float alpha;
  float beta;
  void* out;  // contiguous [batch, m, n]; it may be the addend
};

// The same product for so few rows that reading b is the work, as in decoding.
struct ThinGemm : Gemm {
  static constexpr int64_t kMaxRows = 8;
};

}  // namespace torch_npu::kernels
