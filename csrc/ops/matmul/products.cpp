// ATen's matrix products. Without instructions for half types, PyTorch's CPU kernels for them are up to 300 times
// slower than for float. Whatever our kernel does not take, bad arguments included, goes on to PyTorch's.
// On CUDA tensors the definition is cuBLAS already.
#include <ATen/ops/addbmm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/addmv.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "ops/matmul/gemm.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using at::Scalar;

template <int64_t kRank, auto kStock>
Tensor product(const Tensor& a, const Tensor& b) {
  return a.dim() == kRank && prefers_gemm(a, b, {}) ? gemm(a, b, {}) : kStock(a, b);
}

template <int64_t kRank, auto kStock>
Tensor affine_product(const Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta, const Scalar& alpha) {
  const Affine affine{self, beta, alpha};
  return a.dim() == kRank && prefers_gemm(a, b, affine) ? gemm(a, b, affine) : kStock(self, a, b, beta, alpha);
}

Tensor addmv(const Tensor& self, const Tensor& mat, const Tensor& vec, const Scalar& beta, const Scalar& alpha) {
  if (mat.dim() == 2 && vec.dim() == 1 && self.dim() <= 1) {
    const Affine affine{self, beta, alpha};
    if (const Tensor row = vec.unsqueeze(0); prefers_gemm(row, mat.t(), affine)) {
      return gemm(row, mat.t(), affine).squeeze(0);
    }
  }
  return at::_ops::addmv::call(self, mat, vec, beta, alpha);
}

// A sum of products is one product with the batches side by side, and so is rounded once.
template <auto kAddmm>
Tensor addbmm(const Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta, const Scalar& alpha) {
  if (a.dim() == 3 && a.itemsize() == 2 && is_gemm(a, b.sizes(), b.scalar_type(), {})) {
    return kAddmm(self, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha);
  }
  return at::_ops::addbmm::call(self, a, b, beta, alpha);
}

const bool registered = tune_aten<at::_ops::mm, product<2, at::_ops::mm::call>>() &&
                        tune_aten<at::_ops::bmm, product<3, at::_ops::bmm::call>>() &&
                        tune_aten<at::_ops::addmm, affine_product<2, at::_ops::addmm::call>>() &&
                        tune_aten<at::_ops::baddbmm, affine_product<3, at::_ops::baddbmm::call>>() &&
                        tune_aten<at::_ops::addmv, addmv>() &&
                        Operator(c10::str("_npu_aten::", at::_ops::addbmm::schema_str))
                            .shapes<at::_ops::addbmm::call>()
                            .plain<at::_ops::addbmm::call>()
                            .cpu<addbmm<affine_product<2, at::_ops::addmm::call>>>()
                            .cuda<addbmm<at::_ops::addmm::call>>()
                            .done();

}  // namespace
}  // namespace torch_npu::ops::this_file
