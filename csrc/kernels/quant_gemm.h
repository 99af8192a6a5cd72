#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// out = (sums + bias) * scale * row_scale + offset, rounded once. Any of the four may be null.
struct Epilogue {
  // int8 saturates. int32 is for integer sums, and takes only the bias.
  enum class Element : uint8_t { kFloat, kHalf, kBFloat16, kInt8, kInt32 };

  const void* bias;        // [n], of the sums' type
  const float* scale;      // [n]
  const float* row_scale;  // [m]
  const float* offset;     // [n]
  Element element;
  void* out;  // contiguous [m, n]
};

// Integers [k, n], stored as lines: their rows, or their columns if `transposed`.
struct IntegerMatrix {
  const int8_t* data;
  bool transposed;
  int64_t line_bytes;
};

// Every size is at least 1.
struct QuantGemm {
  int64_t m;
  int64_t n;
  int64_t k;
  IntegerMatrix b;
  Epilogue epilogue;
};

// a @ b in int32, which is exact below k = 2^17 and wraps beyond.
struct Int8Gemm : QuantGemm {
  const int8_t* a;  // contiguous [m, k]
  bool vnni;
};

// A float for each group of rows and each column of b. Columns are neighbours, unless b is transposed.
struct GroupValues {
  const float* data;
  int64_t group_stride;
  int64_t column_stride;
};

// a @ ((b + offset) * scale) in float.
struct DequantGemm : QuantGemm {
  static constexpr int64_t kGroupUnit = 32;

  const float* a;  // contiguous [m, k]
  bool int4;       // two elements to a byte, the first in its low half
  int64_t group;   // rows of b; a multiple of kGroupUnit
  GroupValues scale;
  GroupValues offset;
};

}  // namespace torch_npu::kernels
