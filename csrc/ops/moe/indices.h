// The experts that tokens chose, and the order that sorts tokens by expert.
#pragma once

#include "ops/indices.h"

namespace torch_npu::ops::moe {

// Far more than any model has, and few enough to keep a number for each.
constexpr int64_t kMaxExperts = 1'000'000;

// Tokens [tokens, hidden], and the experts [tokens, k] that they chose.
void check_choices(const char* op, const Tensor& x, const Tensor& expert_idx);

// The position that a stable sort gives each key.
Indices stable_ranks(const Indices& keys);

Indices invert(const Indices& permutation);

}  // namespace torch_npu::ops::moe
