// How quantised tensors and their parameters are stored. These functions are ATen operations, and serve every engine.
//
// int4    An int32 holds eight neighbours, the first in its lowest bits. at::kQUInt4x2 names the type, as upstream.
// scales  An int64 holds a float32 scale in bits 0 to 31, of which the chip's matrix unit reads the top 19, and an
//         integer offset in bits 37 to 45.
#pragma once

#include "ops/common.h"

namespace torch_npu::ops {

constexpr at::ScalarType kInt4 = at::kQUInt4x2;
constexpr int64_t kInt4PerWord = 8;

// An `int` argument that names a dtype, by PyTorch's number or torch_npu's. qint8 and its like count as their integers.
at::ScalarType parse_dtype(const char* op, const char* name, int64_t id);

// The int8 or packed int4 that a tensor holds. `declared` is an argument that may repeat it.
at::ScalarType integer_dtype(const char* op, const char* name, const Tensor& tensor,
                             std::optional<int64_t> declared = {});

// An uninitialised tensor for elements of this shape and dtype. int4 is packed along the last dimension.
Tensor new_quantized(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype);

// Rounds to nearest even and saturates, to an integer dtype or to packed int4. NaN becomes 0.
Tensor round_to(const Tensor& values, at::ScalarType dtype);

// The low four bits of integers [..., 8 * n] as int32 [..., n], and back as int8.
Tensor pack_int4(const Tensor& values);
Tensor unpack_int4(const Tensor& packed);

// A weight [..., k, n] is int8, or int4 as [..., k, n / 8] or as the transpose of [..., n, k / 8]. Returns n.
c10::SymInt weight_columns(const char* op, const char* name, const Tensor& weight, const c10::SymInt& k);

// Such a weight as int8.
Tensor unpack_weight(const Tensor& weight, int64_t k);

// The float32 scales of packed ones. Floating ones are returned as they are.
Tensor unpack_scale(const Tensor& scale);

// What the matrix unit makes of a scale, packed or not: it keeps 19 bits of a floating one.
Tensor matrix_unit_scale(const Tensor& scale);

// The offset that it adds to an int8 result: `offset` as a 9-bit integer, else the packed one, else undefined.
Tensor matrix_unit_offset(const Tensor& scale, const OptionalTensor& offset);

// Floating or integer, as a zero point may be.
void check_real(const char* op, const char* name, const Tensor& tensor);

// Floating, or packed.
void check_scale(const char* op, const char* name, const Tensor& scale);

// One value, or one for each of n channels, as [1], [n], [1, 1] or [1, n].
void check_channels(const char* op, const char* name, const Tensor& tensor, const c10::SymInt& n);

// The contiguous `count` elements that a kernel reads, from as many or from one. Undefined stays undefined.
Tensor kernel_vector(const Tensor& tensor, int64_t count, at::ScalarType dtype = at::kFloat);

template <class T = float>
const T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
}

}  // namespace torch_npu::ops
