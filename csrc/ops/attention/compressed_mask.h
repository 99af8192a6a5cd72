// The causal and band modes take one triangle of a fixed size as their mask, whatever the lengths. It only stands for
// the mode's band, so it is checked and then set aside.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/attention/core.h"

namespace torch_npu::ops::attention {

constexpr int64_t kCompressedSize = 2048;

// `mask` is a matrix of bytes with kCompressedSize columns. Only the corner that the sequences cover is read, so that
// the check is a small share of any call. libc scans it at memory speed, which ATen does not.
inline void check_compressed_mask(const char* op, int64_t sparse_mode, const Tensor& mask,
                                  const std::vector<Sequence>& sequences) {
  if (mask.is_meta()) {
    return;
  }
  static constexpr std::array<char, kCompressedSize> kZeros{};
  int64_t rows = 0;
  int64_t columns = 0;
  for (const Sequence& sequence : sequences) {
    rows = std::clamp(sequence.queries, rows, std::min(mask.size(0), kCompressedSize));
    columns = std::clamp(sequence.keys, columns, kCompressedSize);
  }
  // A GPU answers with one bit, and sends its mask only for the error.
  if (!mask.is_cpu()) {
    const Tensor corner = mask.slice(0, 0, rows).slice(1, 0, columns).to(at::kBool);
    if (corner.equal(corner.new_ones(corner.sizes()).triu_(1))) {
      return;
    }
  }
  const bool readable = mask.is_cpu() && mask.stride(1) == 1;
  const Tensor host = readable ? mask : mask.slice(0, 0, rows).slice(1, 0, columns).contiguous().cpu();
  for (int64_t i = 0; i < rows && columns > 0; ++i) {
    const char* row = static_cast<const char*>(host.const_data_ptr()) + i * host.stride(0);
    const int64_t seen = std::min(i + 1, columns);
    TORCH_CHECK(std::memcmp(row, kZeros.data(), seen) == 0 && std::memchr(row + seen, 0, columns - seen) == nullptr, op,
                ": expected the compressed atten_mask of sparse_mode ", sparse_mode,
                " to be True above its diagonal and False elsewhere, but got other values in row ", i);
  }
}

}  // namespace torch_npu::ops::attention
