#include "ops/moe/indices.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>

namespace torch_npu::ops::moe {

void check_rank(const char* op, const char* name, const Tensor& tensor, int64_t least, int64_t most) {
  TORCH_CHECK(tensor.dim() >= least && tensor.dim() <= most, op, ": expected ", name, " to be ", least,
              least == most ? "" : c10::str("D to ", most), "D, but got shape ", tensor.sym_sizes());
}

void check_choice(const char* op, const char* name, int64_t value, int64_t first, int64_t last) {
  TORCH_CHECK(value >= first && value <= last, op, ": expected ", name, " to be from ", first, " to ", last,
              ", but got ", value);
}

void check_count(const char* op, const char* name, const c10::SymInt& count) {
  check_choice(op, name, count.maybe_as_int().value_or(0), 0, INT32_MAX);
}

void check_indices(const char* op, const char* name, const Tensor& indices) {
  TORCH_CHECK(indices.scalar_type() == at::kInt || indices.scalar_type() == at::kLong, op, ": expected ", name,
              " to be int32 or int64, but got ", indices.scalar_type());
  check_count(op, "the number of indices", indices.sym_numel());
}

void check_choices(const char* op, const Tensor& x, const Tensor& expert_idx) {
  check_rank(op, "x", x, 2);
  check_rank(op, "expert_idx", expert_idx, 2);
  check_indices(op, "expert_idx", expert_idx);
  check_shape(op, "expert_idx", expert_idx, {x.sym_size(0), expert_idx.sym_size(1)});
}

Indices read_indices(const Tensor& indices) {
  const Tensor host = indices.cpu().contiguous();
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
  return at::tensor(c10::IntArrayRef(indices), like.options().dtype(dtype));
}

Indices stable_ranks(const Indices& keys) {
  if (keys.empty()) {
    return {};
  }
  Indices positions(keys.size());
  const int64_t least = std::ranges::min(keys);
  const uint64_t spread = static_cast<uint64_t>(std::ranges::max(keys)) - static_cast<uint64_t>(least);
  if (spread > 16 * keys.size()) {
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::stable_sort(positions, {}, [&](int64_t i) { return keys[i]; });
    return invert(positions);
  }
  // Expert ids are close together, so they are counted.
  Indices next(spread + 1);
  for (const int64_t key : keys) {
    ++next[key - least];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});
  for (size_t i = 0; i < keys.size(); ++i) {
    positions[i] = next[keys[i] - least]++;
  }
  return positions;
}

Indices invert(const Indices& permutation) {
  Indices inverse(permutation.size());
  for (size_t i = 0; i < permutation.size(); ++i) {
    inverse[permutation[i]] = static_cast<int64_t>(i);
  }
  return inverse;
}

}  // namespace torch_npu::ops::moe
