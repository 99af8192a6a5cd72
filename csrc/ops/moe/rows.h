// Moving tokens to the rows that the experts work on, and back. Callers have checked the shapes and the indices.
#pragma once

#include "ops/moe/indices.h"

namespace torch_npu::ops::moe {

// Each token has k slots, one for each expert that it chose. A slot has one of `row_count` rows, or is dropped.
struct Routes {
  // Slots whose row is negative, or lies past the last, are dropped.
  Routes(int64_t tokens, int64_t k, Indices rows, int64_t row_count);

  int64_t tokens;
  int64_t k;
  Indices rows;  // [tokens, k], with -1 for a dropped slot
  int64_t row_count;
};

// Routes that are still the tensor that the caller passed, so that a GPU can follow them without the host.
struct ListedRoutes {
  // -1 is how npu_moe_init_routing_v2 marks a dropped slot. The rows may have been cut short.
  int64_t last() const { return std::max(row_count, tokens * k) - 1; }
  Routes read() const { return {tokens, k, read_indices(op, "sorted_indices", rows, -1, last()), row_count}; }

  const char* op;
  int64_t tokens;
  int64_t k;
  Tensor rows;
  int64_t row_count;
};

// out[rows[t, j]] = x[t], for any dtype. No row is named twice, and those that are not named are zero.
Tensor spread_rows(Path path, const Tensor& x, const Routes& routes);

// On a GPU, for contiguous int64 rows [tokens, k] that are a permutation. Those from `row_count` on are dropped.
Tensor spread_rows_on_gpu(const Tensor& x, const Tensor& rows, int64_t row_count);

// The optional parts of a combination. All but `weights` have the dtype of the rows.
struct Terms {
  Tensor weights{};  // [tokens, k]
  Tensor bias{};     // [experts, columns]
  Indices experts{};
  std::array<Tensor, 2> skips{};  // [tokens, columns]
};

// out[t] = skips[0][t] + skips[1][t] + the sum over j of weights[t, j] * (x[rows[t, j]] + bias[experts[t, j]]).
// A dropped slot adds only its bias. As the chip unpermutes, a slot of weight 0 adds nothing even if its row holds NaN.
Tensor combine_rows(Path path, const Tensor& x, const Routes& routes, const Terms& terms = {});
Tensor combine_rows(Path path, const Tensor& x, const ListedRoutes& routes, const Tensor& weights = {});

// The gradients of x and of the weights. Without weights, x is not needed and the second is undefined.
std::tuple<Tensor, Tensor> combine_rows_backward(Path path, const Tensor& grad, const Routes& routes, const Tensor& x,
                                                 const Tensor& weights);
std::tuple<Tensor, Tensor> combine_rows_backward(Path path, const Tensor& grad, const ListedRoutes& routes,
                                                 const Tensor& x, const Tensor& weights);

}  // namespace torch_npu::ops::moe
