// Products of CUDA tensors that ATen's plain mm does not offer. Operands have any strides, and are not empty.
#pragma once

#include "ops/common.h"

namespace torch_npu::ops::cublas {

// Matrices or batches of them, multiplied in their own dtype. The result is the sums, in the compute dtype.
Tensor wide_product(const Tensor& a, const Tensor& b);

// int8 [m, k] @ [k, n] in int32.
Tensor int8_product(const Tensor& a, const Tensor& b);

// Whether `grouped_product` takes these: [m, k] and [groups, k, n] where the groups divide m, or [m, k] and [k, n]
// where they divide k.
bool is_grouped_product(const Tensor& a, const Tensor& b, int64_t groups);

// Contiguous [m, n], with zeros after the last group, or [groups, m, n].
Tensor grouped_product(const Tensor& a, const Tensor& b, const std::vector<int64_t>& ends);

}  // namespace torch_npu::ops::cublas
