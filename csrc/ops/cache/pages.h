// The shapes of paged KV caches. A token is [heads, head_size], and a cache has one of two orders:
//   dense:    [blocks, block_size, heads, head_size]
//   fractal:  [blocks, heads * head_size / width, block_size, width], which upstream calls NZ
// The width is 32 bytes or 16 elements.
#pragma once

#include "ops/cache/rows.h"

namespace torch_npu::ops::cache {

enum class Order : uint8_t { kDense, kFractal };

// A cache and the tokens that go into it or come out of it.
struct Side {
  const char* name;
  const char* cache_name;
  const Tensor& tokens;
  const Tensor& cache;
};

inline Side key_side(const Tensor& tokens, const Tensor& cache) { return {"key", "key_cache", tokens, cache}; }
inline Side value_side(const Tensor& tokens, const Tensor& cache) { return {"value", "value_cache", tokens, cache}; }

inline bool fits(const Side& side, Order order) {
  const c10::SymIntArrayRef cache = side.cache.sym_sizes();
  if (side.tokens.dim() < 2 || cache.size() != 4) {
    return false;
  }
  const c10::SymIntArrayRef token = side.tokens.sym_sizes().slice(1);
  if (order == Order::kDense) {
    return token == cache.slice(2);
  }
  return (cache[3] == 16 || cache[3] * side.cache.element_size() == 32) &&
         c10::multiply_integers(token) == cache[1] * cache[3];
}

// Upstream goes by the caches' storage format, which operators do not see. The shapes fit both orders only if the
// head size is the width and there are as many heads as a block has slots. That counts as dense.
inline Order order_by_shape(const Side& keys, const Side& values) {
  const auto both_fit = [&](Order order) { return fits(keys, order) && fits(values, order); };
  return !both_fit(Order::kDense) && both_fit(Order::kFractal) ? Order::kFractal : Order::kDense;
}

inline void check_side(const char* op, const Side& side, Order order) {
  check_rank(op, side.cache_name, side.cache, 4);
  check_dtype(op, side.name, side.tokens, side.cache.scalar_type());
  TORCH_CHECK(fits(side, order), op, ": expected ", side.cache_name, " to be ",
              order == Order::kDense ? "[blocks, block_size, heads, head_size]"
                                     : "in NZ order, [blocks, heads * head_size / width, block_size, width],",
              " for ", side.name, " of shape ", side.tokens.sym_sizes(), ", but got ", side.cache.sym_sizes());
}

inline void check_same_pages(const char* op, const Tensor& key_cache, const Tensor& value_cache, Order order) {
  const int64_t position = order == Order::kDense ? 1 : 2;
  TORCH_CHECK(key_cache.sym_size(0) == value_cache.sym_size(0) &&
                  key_cache.sym_size(position) == value_cache.sym_size(position),
              op, ": expected both caches to have the same blocks and block size, but got shapes ",
              key_cache.sym_sizes(), " and ", value_cache.sym_sizes());
}

// Of shape [blocks, block_size, ...] in either order.
inline Table slots_of(const Tensor& cache, Order order) {
  return {order == Order::kDense ? cache : cache.transpose(1, 2), 2};
}

}  // namespace torch_npu::ops::cache
