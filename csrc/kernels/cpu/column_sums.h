// The gradients of a norm's parameters: sums over all rows, taken while each row's own gradient is computed.
#pragma once

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// Calls body(row, partial) for each row, which adds `length` terms to `partial`, and writes their sums to `totals`.
template <class Body>
void sum_over_rows(int64_t rows, int64_t length, float* totals, const Body& body) {
  const RowBlocks blocks(rows);
  const Scratch partials(blocks.count, length * int64_t{sizeof(float)});
  parallel_for(blocks.count, blocks.first_row(1) * length, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      auto* partial = static_cast<float*>(partials.row(block));
      std::memset(partial, 0, length * sizeof(float));
      for (int64_t row = blocks.first_row(block), last = blocks.first_row(block + 1); row < last; ++row) {
        body(row, partial);
      }
    }
  });
  parallel_for(length, blocks.count, [&](int64_t begin, int64_t end) {
    float* total = totals + begin;
    std::memset(total, 0, (end - begin) * sizeof(float));
    for (int64_t block = 0; block < blocks.count; ++block) {
      const float* partial = static_cast<const float*>(partials.row(block)) + begin;
      map(end - begin, Output<float>(total, end - begin), [](Vec a, Vec b) { return a + b; }, total, partial);
    }
  });
}

}  // namespace
}  // namespace torch_npu::kernels
