// The matrix product that operators share on the CPU engine.
#pragma once

#include "kernels/gemm.h"
#include "ops/common.h"

namespace torch_npu::ops {

// The term of alpha * a @ b + beta * addend. The addend may be undefined, and is not read if beta is 0.
struct Affine {
  Tensor addend;
  at::Scalar beta = 1;
  at::Scalar alpha = 1;
};

// The matrix itself if its rows or its columns are dense, and otherwise a copy.
Tensor with_lines(const Tensor& matrix);

// Such a matrix, or batch of them, as the kernels see it.
kernels::Matrix describe(const Tensor& matrix);

// Whether PyTorch's products and convolutions use instructions made for this half type, and so beat widening.
bool has_native_products(at::ScalarType dtype);

// Whether `gemm` takes these operands, which it does not if they are empty or PyTorch would refuse them.
// `b` is the shape of the right one.
bool is_gemm(const Tensor& a, c10::IntArrayRef b, at::ScalarType b_dtype, const Affine& affine);

// Whether, besides, it is faster than PyTorch's kernel on this processor.
bool prefers_gemm(const Tensor& a, const Tensor& b, const Affine& affine);

// [m, k] @ [k, n], or [batch, m, k] @ [batch, k, n], with any strides. The result is contiguous.
Tensor gemm(const Tensor& a, const Tensor& b, const Affine& affine);

// The same with `b` as the kernels see it.
Tensor gemm(const Tensor& a, const kernels::Matrix& b, int64_t n, const Affine& affine);

}  // namespace torch_npu::ops
