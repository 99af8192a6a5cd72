#include "ops/moe/indices.h"

#include <algorithm>
#include <numeric>

namespace torch_npu::ops::moe {

void check_choices(const char* op, const Tensor& x, const Tensor& expert_idx) {
  check_rank(op, "x", x, 2);
  check_rank(op, "expert_idx", expert_idx, 2);
  check_indices(op, "expert_idx", expert_idx);
  check_shape(op, "expert_idx", expert_idx, {x.sym_size(0), expert_idx.sym_size(1)});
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
