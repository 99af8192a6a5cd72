// Moving tokens to and from the rows that the experts work on. Each token has k slots, and `rows`, [tokens, k], gives
// each slot's row, or -1 if it was dropped. Matrices are contiguous.
#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

struct Slots {
  int64_t tokens;
  int64_t k;
  const int64_t* rows;
};

// Each id's place in a stable sort, on a GPU. Any id is valid, but one outside [-1, 1020] is compared with all others.
struct StableRanks {
  static constexpr int64_t kMostIds = 0x40000;  // which bounds that work

  const void* ids;
  bool int64;     // or else int32
  int64_t count;  // at least 1
  int32_t* ranks;
  int64_t* wide_ranks;  // the same numbers
};

// out[rows[t, j]] = x[t], bit for bit. No row is named twice. A GPU also drops rows from out_rows on.
struct SpreadRows {
  Slots slots;
  int64_t row_bytes;
  int64_t out_rows;
  const void* x;
  void* out;
};

// out[t] = skips[0][t] + skips[1][t] + the sum over j of weights[t, j] * (x[rows[t, j]] + bias[experts[t, j]]).
// A slot of weight 0 is not read, and a dropped one adds only its bias.
struct CombineRows {
  Slots slots;
  Dtype dtype;
  int64_t columns;
  const void* x;
  const float* weights;  // null for ones
  const void* bias;      // may be null
  const int64_t* experts;
  const void* skips[2];  // either may be null
  void* out;
};

// dx[rows[t, j]] = weights[t, j] * dout[t], and dweights[t, j] = x[rows[t, j]] . dout[t]. No row is named twice.
struct CombineRowsBackward {
  Slots slots;
  Dtype dtype;
  int64_t columns;
  int64_t x_rows;
  const void* dout;
  const void* x;
  const float* weights;  // null for ones, and then x and dweights are not touched
  void* dx;
  float* dweights;
};

}  // namespace torch_npu::kernels
