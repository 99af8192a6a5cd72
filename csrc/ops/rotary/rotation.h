// What the rotary operators share:  y = x * cos + quarter_turn(x) * sin, over the last dimension.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/stack.h>

#include "kernels/rotary.h"
#include "ops/cache/rows.h"

namespace torch_npu::ops::rotary {

using kernels::Pairing;

// Each pair (x1, x2) becomes (-x2, x1). The pairs are halves or neighbours.
inline Tensor quarter_turn(const Tensor& x, Pairing pairing) {
  const c10::SymInt half = x.sym_size(-1) / 2;
  const int64_t dim = pairing == Pairing::kHalves ? -2 : -1;
  const Tensor pairs = dim == -2 ? x.unflatten_symint(-1, {2, half}) : x.unflatten_symint(-1, {half, 2});
  return at::stack({-pairs.select(dim, 1), pairs.select(dim, 0)}, dim).flatten(-2);
}

// In x's compute dtype.
inline Tensor turned(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairing pairing) {
  const Tensor wide = widen(x);
  return wide * cos.to(wide.scalar_type()) + quarter_turn(wide, pairing) * sin.to(wide.scalar_type());
}

inline void check_key_dtype(const char* op, const Tensor& query, const Tensor& key) {
  TORCH_CHECK(key.scalar_type() == query.scalar_type(), op, ": expected key to be ", query.scalar_type(),
              " as query is, but got ", key.scalar_type());
}

// An element that is reached twice would be turned twice. Callers that have one tensor to turn pass it as both, so that
// is allowed: the result says whether the key is left to turn after the query.
inline bool check_turnable_in_place(const char* op, const Tensor& query, const Tensor& key) {
  for (const Tensor* tensor : {&query, &key}) {
    if (tensor->numel() > 0) {
      cache::check_writable(op, "query and key", *tensor);
    }
  }
  if (query.is_alias_of(key) && query.storage_offset() == key.storage_offset() && query.sizes() == key.sizes() &&
      query.strides() == key.strides()) {
    return false;
  }
  const at::MemOverlapStatus shared = at::get_overlap_status(query, key);
  TORCH_CHECK(shared != at::MemOverlapStatus::Full && shared != at::MemOverlapStatus::Partial, op,
              ": expected query and key, which are written in place, to be separate or the same, but shapes ",
              query.sizes(), " and ", key.sizes(), " overlap");
  return true;
}

}  // namespace torch_npu::ops::rotary
