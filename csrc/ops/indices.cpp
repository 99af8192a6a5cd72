#include "ops/indices.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

namespace torch_npu::ops {

void check_count(const char* op, const char* name, const c10::SymInt& count) {
  check_choice(op, name, count.maybe_as_int().value_or(0), 0, INT32_MAX);
}

void check_indices(const char* op, const char* name, const Tensor& indices) {
  TORCH_CHECK(indices.scalar_type() == at::kInt || indices.scalar_type() == at::kLong, op, ": expected ", name,
              " to be int32 or int64, but got ", indices.scalar_type());
  check_count(op, "the number of indices", indices.sym_numel());
}

Indices read_indices(const Tensor& indices) {
  const Tensor host = (indices.is_cpu() ? indices : indices.cpu()).contiguous();
  const auto read = [&](const auto* first) { return Indices(first, first + host.numel()); };
  return host.scalar_type() == at::kInt ? read(host.const_data_ptr<int32_t>()) : read(host.const_data_ptr<int64_t>());
}

Indices read_indices(const char* op, const char* name, const Tensor& indices, int64_t first, int64_t last) {
  Indices values = read_indices(indices);
  const auto bad = std::ranges::find_if(values, [&](int64_t value) { return value < first || value > last; });
  TORCH_CHECK(bad == values.end(), op, ": expected ", name, " to hold values from ", first, " to ", last, ", but got ",
              *bad, " at position ", bad - values.begin());
  return values;
}

Tensor index_tensor(const Indices& indices, const Tensor& like, at::ScalarType dtype) {
  // CUDA takes pageable memory before it returns, so nothing need wait for the copy.
  return at::tensor(c10::IntArrayRef(indices), at::dtype(dtype)).to(like.device(), dtype, /*non_blocking=*/true);
}

}  // namespace torch_npu::ops
