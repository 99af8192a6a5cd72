// The per-channel passes and checks of the SyncBatchNorm family. Channels are dimension 1.
//
// An operator is written once, over a `Passes` type: PlainPasses makes it the plain definition and TunedPasses the
// CPU kernel. The arithmetic on [channels] vectors between the passes is in float64 in both.
#pragma once

#include "ops/common.h"

namespace torch_npu::ops {

struct PlainPasses {
  // With d = x - shift, and u = dy if it is defined, else d: sum(u) and sum(u * d), in float64.
  static std::tuple<Tensor, Tensor> sums(const Tensor& x, const Tensor& dy, const Tensor& shift);

  // y = (x - shift) * x_scale + offset, plus dy * dy_scale if dy is defined.
  // `coefficients` is [4, channels], in that order.
  static void affine(const Tensor& x, const Tensor& dy, const Tensor& coefficients, const Tensor& y);
};

struct TunedPasses {
  static std::tuple<Tensor, Tensor> sums(const Tensor& x, const Tensor& dy, const Tensor& shift);
  static void affine(const Tensor& x, const Tensor& dy, const Tensor& coefficients, const Tensor& y);
};

void check_activations(const char* op, const Tensor& input);

// A floating tensor with one value for each channel of `input`. An absent one passes.
void check_per_channel(const char* op, const char* name, const OptionalTensor& tensor, const Tensor& input);

// [channels] in float64.
inline Tensor per_channel(const Tensor& tensor) { return tensor.flatten().to(at::kDouble); }

inline Tensor new_per_channel(const Tensor& input, at::ScalarType dtype) {
  return new_output(input, {input.sym_size(1)}, dtype);
}

inline Tensor per_channel_or(const OptionalTensor& tensor, double absent, const Tensor& input) {
  return tensor.has_value() && tensor->defined() ? per_channel(*tensor)
                                                 : new_per_channel(input, at::kDouble).fill_(absent);
}

// Uninitialised, with the shape, dtype and memory format of `input`.
inline Tensor new_activations(const Tensor& input) {
  return at::empty_symint(input.sym_sizes(), input.options(), input.suggest_memory_format());
}

// What PyTorch's CUDA kernels take in every release: activations that are dense in the input's memory format, and
// contiguous [channels] vectors of the compute dtype.
inline Tensor cuda_activations(const Tensor& tensor, const Tensor& input) {
  return tensor.contiguous(input.suggest_memory_format());
}

inline Tensor cuda_vector(const OptionalTensor& tensor, const Tensor& input, double absent = 0) {
  return tensor.has_value() && tensor->defined() ? tensor->flatten().to(compute_dtype(input)).contiguous()
                                                 : new_per_channel(input, compute_dtype(input)).fill_(absent);
}

// The chip's rule for merged statistics and gradient sums.
inline at::ScalarType statistics_dtype(const Tensor& input, const Tensor& mean) {
  return input.scalar_type() == at::kHalf && mean.scalar_type() == at::kHalf ? at::kHalf : compute_dtype(input);
}

void check_counts(const char* op, const Tensor& counts);

// Reads the values: none may be negative, and the total must be positive.
double total_count(const char* op, const Tensor& counts);

}  // namespace torch_npu::ops
