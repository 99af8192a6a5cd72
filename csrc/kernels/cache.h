// Moving rows in and out of a strided table, on a GPU.
#pragma once

#include "kernels/survey.h"

namespace torch_npu::kernels {

// Dimensions from the innermost outwards, with strides in bytes. There is at least one.
struct ByteLayout {
  static constexpr int kMaxRank = 4;

  int rank;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
};

// `count` contiguous slices, each of which is the bytes of one row. Nothing is empty.
struct RowCopy {
  ByteLayout rows;   // where a row of the table starts
  ByteLayout bytes;  // where its bytes lie from there. The innermost stride is 1
  int64_t count;
  int64_t slice_stride;
  const void* from;
  void* to;
};

// Writes each slice to its row, unless it is superseded. If the survey refused an index, nothing is written.
struct ScatterRows {
  RowCopy copy;
  Survey survey;
};

struct GatherRows {
  RowCopy copy;
  const int64_t* rows;
};

}  // namespace torch_npu::kernels
