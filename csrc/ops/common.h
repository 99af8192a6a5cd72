// Argument checks and dtype rules that operators share.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "kernels/launch.h"

namespace torch_npu::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// What an operator does once it has checked its arguments and allocated its results: nothing, as the meta kernel, its
// plain definition, or its kernel for the tensors' device.
enum class Path : uint8_t { kShapes, kPlain, kTuned };

// The tuned kernels' name for the tensor's dtype, if they have one. Other dtypes take the plain definition.
inline std::optional<kernels::Dtype> kernel_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::Dtype::kFloat;
    case at::kHalf:
      return kernels::Dtype::kHalf;
    case at::kBFloat16:
      return kernels::Dtype::kBFloat16;
    default:
      return std::nullopt;
  }
}

// Half types are widened to float, computed there, and rounded once.
inline at::ScalarType compute_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline Tensor widen(const Tensor& tensor) { return tensor.to(compute_dtype(tensor)); }

// An uninitialised contiguous tensor on the device of `like`, and of its dtype unless one is given.
inline Tensor new_output(const Tensor& like, c10::SymIntArrayRef sizes, std::optional<at::ScalarType> dtype = {}) {
  return at::empty_symint(sizes, like.options().dtype(dtype.value_or(like.scalar_type())));
}

inline void check_floating(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(kernel_dtype(tensor) || tensor.scalar_type() == at::kDouble, op, ": expected ", name,
              " to be float16, bfloat16, float32 or float64, but got ", tensor.scalar_type());
}

inline void check_dtype(const char* op, const char* name, const Tensor& tensor, at::ScalarType expected) {
  TORCH_CHECK(tensor.scalar_type() == expected, op, ": expected ", name, " to be ", expected, ", but got ",
              tensor.scalar_type());
}

inline void check_rank(const char* op, const char* name, const Tensor& tensor, int64_t least, int64_t most) {
  TORCH_CHECK(tensor.dim() >= least && tensor.dim() <= most, op, ": expected ", name, " to have ", least,
              least == most ? "" : c10::str(" to ", most), most == 1 ? " dimension" : " dimensions", ", but got shape ",
              tensor.sym_sizes());
}

inline void check_rank(const char* op, const char* name, const Tensor& tensor, int64_t rank) {
  check_rank(op, name, tensor, rank, rank);
}

// A setting that chooses among modes.
inline void check_choice(const char* op, const char* name, int64_t value, int64_t first, int64_t last) {
  TORCH_CHECK(value >= first && value <= last, op, ": expected ", name, " to be from ", first, " to ", last,
              ", but got ", value);
}

inline void check_shape(const char* op, const char* name, const Tensor& tensor, c10::SymIntArrayRef expected) {
  TORCH_CHECK(tensor.sym_sizes() == expected, op, ": expected ", name, " to have shape ", expected, ", but got ",
              tensor.sym_sizes());
}

// For an output whose shape comes from the caller's numbers. No chip holds 2^36 elements of two bytes.
inline void check_output_size(const char* op, c10::SymIntArrayRef sizes) {
  double elements = 1;
  for (const c10::SymInt& size : sizes) {
    elements *= static_cast<double>(size.maybe_as_int().value_or(1));
  }
  TORCH_CHECK_WITH(OutOfMemoryError, elements <= 0x1p36, op,
                   ": expected an output of at most 2^36 elements, but got shape ", sizes);
}

// A gradient has the shape and dtype of its tensor.
inline void check_gradient(const char* op, const char* name, const Tensor& grad, const Tensor& of) {
  check_shape(op, name, grad, of.sym_sizes());
  check_dtype(op, name, grad, of.scalar_type());
}

}  // namespace torch_npu::ops
