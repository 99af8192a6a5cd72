// The last step of every operator that turns floats into integers.
#pragma once

#include "kernels/quantize.h"
#include "ops/quant/encoding.h"

namespace torch_npu::ops {

using kernels::QuantMode;

// What shares a measured scale: a row, a column of each matrix, or everything.
enum class Extent : uint8_t { kToken, kChannel, kTensor };

struct Quantization {
  QuantMode mode;
  at::ScalarType dtype = at::kChar;  // or uint8, int32 or kInt4
  Tensor scale{};                    // broadcasts to x, or is undefined. The dynamic modes call it a smoothing scale
  Tensor offset{};                   // likewise, for the static modes
  Tensor groups{};                   // if defined, int64 [rows]: each row's index into a scale and offset [groups, n]
  Extent extent = Extent::kToken;
};

// Contiguous results. The dynamic modes have a scale for each extent, and the asymmetric one an offset too.
struct Quantized {
  Tensor values;
  Tensor scale{};
  Tensor offset{};
};

// The dtype argument of a dynamic quantisation: int8 unless it names int4.
at::ScalarType dynamic_dtype(const char* op, const char* name, std::optional<int64_t> id);

// Uninitialised results for floats of this shape, whose last dimension is a row.
Quantized new_quantized(const char* op, const Tensor& like, c10::SymIntArrayRef sizes, const Quantization& how);

// A vector of int32 or int64.
void check_group_index(const char* op, const Tensor& group_index);

// Which group each row belongs to, after checking `sizes`: the groups' lengths, or if `cumulative` their ends. Lengths
// may leave the last rows out, and then the result is shorter.
Tensor row_groups(const char* op, const Tensor& sizes, bool cumulative, int64_t rows);

// The kernel takes a scale and an offset of one value, or of one for each column.
void quantize(Path path, const Tensor& x, const Quantization& how, const Quantized& out);

// A Quantization as kernels see it, for rows of n floats. It keeps the converted parameters alive.
class KernelQuantizer {
 public:
  KernelQuantizer(const Quantization& how, const Quantized& out, int64_t n);
  const kernels::Quantizer& task() const { return task_; }

 private:
  Tensor scale_;
  Tensor offset_;
  kernels::Quantizer task_;
};

}  // namespace torch_npu::ops
