// Expert ids, row numbers and group lists. They are few beside the rows that they move and must be validated before
// use, so every engine works on them on the host.
#pragma once

#include <vector>

#include "ops/quant/encoding.h"

namespace torch_npu::ops::moe {

using Indices = std::vector<int64_t>;

// Far more than any model has, and few enough to keep a number for each.
constexpr int64_t kMaxExperts = 1'000'000;

void check_rank(const char* op, const char* name, const Tensor& tensor, int64_t least, int64_t most);

inline void check_rank(const char* op, const char* name, const Tensor& tensor, int64_t rank) {
  check_rank(op, name, tensor, rank, rank);
}

// A setting that chooses among modes.
void check_choice(const char* op, const char* name, int64_t value, int64_t first, int64_t last);

// A number of rows or slots, which results count in int32.
void check_count(const char* op, const char* name, const c10::SymInt& count);

// int32 or int64, and few enough for check_count.
void check_indices(const char* op, const char* name, const Tensor& indices);

// Tokens [tokens, hidden], and the experts [tokens, k] that they chose.
void check_choices(const char* op, const Tensor& x, const Tensor& expert_idx);

Indices read_indices(const Tensor& indices);

// Also checks that each lies in [first, last].
Indices read_indices(const char* op, const char* name, const Tensor& indices, int64_t first, int64_t last);

// A vector on the device of `like`.
Tensor index_tensor(const Indices& indices, const Tensor& like, at::ScalarType dtype = at::kLong);

// The position that a stable sort gives each key.
Indices stable_ranks(const Indices& keys);

Indices invert(const Indices& permutation);

}  // namespace torch_npu::ops::moe
