#include "ops/matmul/cublas.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "ops/indices.h"

namespace torch_npu::ops::cublas {
namespace {

constexpr int64_t kAlignment = 16;      // bytes
constexpr int64_t kLeastInt8Rows = 32;  // _int_mm wants more than 16
constexpr int64_t kMostGroups = 1023;   // one block of threads describes them all

// Whether the rows are dense, apart, and each aligned.
bool has_aligned_rows(const Tensor& matrix) {
  const auto is_whole = [&](int64_t stride) { return stride * matrix.element_size() % kAlignment == 0; };
  return matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1) &&
         std::ranges::all_of(matrix.strides().slice(0, matrix.dim() - 1), is_whole) &&
         reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % kAlignment == 0;
}

// Such a matrix, with zeros added.
Tensor padded(const Tensor& matrix, int64_t rows, int64_t columns) {
  const bool fits = matrix.size(0) == rows && matrix.size(1) == columns;
  if (fits && has_aligned_rows(matrix)) {
    return matrix;
  }
  Tensor copy = fits ? matrix.new_empty({rows, columns}) : matrix.new_zeros({rows, columns});
  copy.narrow(0, 0, matrix.size(0)).narrow(1, 0, matrix.size(1)).copy_(matrix);
  return copy;
}

int64_t round_up(int64_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

}  // namespace

Tensor wide_product(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() == compute_dtype(a)) {
    return a.dim() == 2 ? at::mm(a, b) : at::bmm(a, b);
  }
  return a.dim() == 2 ? at::mm(a, b, at::kFloat) : at::bmm(a, b, at::kFloat);
}

// Rows of a against columns of b is the one order that cuBLAS has on every GPU.
Tensor int8_product(const Tensor& a, const Tensor& b) {
  const int64_t k = round_up(a.size(1));
  const Tensor sums =
      at::_int_mm(padded(a, std::max(a.size(0), kLeastInt8Rows), k), padded(b.t(), round_up(b.size(1)), k).t());
  return sums.narrow(0, 0, a.size(0)).narrow(1, 0, b.size(1));
}

// For other dtypes _grouped_mm is itself a loop, after a second look at the ends. Each group must begin aligned, so
// the dimension that they divide is never the dense one.
bool is_grouped_product(const Tensor& a, const Tensor& b, int64_t groups) {
  const bool laid_out = b.dim() == 3 ? has_aligned_rows(a) && (has_aligned_rows(b) || has_aligned_rows(b.mT()))
                                     : has_aligned_rows(a.t()) && has_aligned_rows(b);
  return a.is_cuda() && a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16 && groups > 0 &&
         groups <= kMostGroups && a.numel() > 0 && b.numel() > 0 && std::max(a.size(0), a.size(1)) <= INT32_MAX &&
         b.size(-1) * b.element_size() % kAlignment == 0 && laid_out;
}

// The kernel may leave alone what no product writes.
Tensor grouped_product(const Tensor& a, const Tensor& b, const std::vector<int64_t>& ends) {
  Tensor out = at::_grouped_mm(a, b, index_tensor(ends, a, at::kInt));
  if (b.dim() == 3) {
    out.slice(0, ends.back()).zero_();
    return out;
  }
  for (int64_t g = 0; g < std::ssize(ends); ++g) {
    if (ends[g] == (g == 0 ? 0 : ends[g - 1])) {
      out[g].zero_();
    }
  }
  return out;
}

}  // namespace torch_npu::ops::cublas
