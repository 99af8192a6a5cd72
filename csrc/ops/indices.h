// Tensors whose values index memory: slots, block tables, lengths, positions, expert ids and group lists. They are few
// beside the rows that they move and must be validated before use, so every engine works on them on the host.
#pragma once

#include <vector>

#include "ops/common.h"

namespace torch_npu::ops {

using Indices = std::vector<int64_t>;

// A number of rows or slots, which results count in int32.
void check_count(const char* op, const char* name, const c10::SymInt& count);

// int32 or int64, and few enough for check_count.
void check_indices(const char* op, const char* name, const Tensor& indices);

// A copy, so that the values cannot change between their validation and their use.
Indices read_indices(const Tensor& indices);

// Also checks that each lies in [first, last].
Indices read_indices(const char* op, const char* name, const Tensor& indices, int64_t first, int64_t last);

// A vector on the device of `like`.
Tensor index_tensor(const Indices& indices, const Tensor& like, at::ScalarType dtype = at::kLong);

}  // namespace torch_npu::ops
