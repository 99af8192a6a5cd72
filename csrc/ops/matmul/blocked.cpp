// alpha * a @ b + beta * addend, where b or its transpose is a FRACTAL_NZ matrix that is read in place. The bridge
// calls this for ATen's products.
//
// `blocks` is that matrix as stored, ([batch,] ceil(columns / 16), rows, 16), less its rows of padding.
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>

#include "ops/matmul/gemm.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using at::Scalar;
using kernels::kRun;

constexpr const char* kOp = "_npu_matmul_nz";

// With more rows than this, instructions for the half type are taken to gain more than unpacking costs.
constexpr int64_t kUnpackRows = 128;

void check_blocks(const Tensor& blocks, int64_t columns) {
  TORCH_CHECK((blocks.dim() == 3 || blocks.dim() == 4) && blocks.size(-1) == kRun && columns >= 0 &&
                  columns <= blocks.size(-3) * kRun,
              kOp, ": expected blocks of shape ([batch,] ceil(", columns, " / 16), rows, 16), but got ",
              blocks.sizes());
}

Tensor plain(const OptionalTensor& addend, const Tensor& a, const Tensor& blocks, int64_t columns, bool transposed,
             const Scalar& beta, const Scalar& alpha) {
  check_blocks(blocks, columns);
  const Tensor matrix = blocks.transpose(-3, -2).flatten(-2).narrow(-1, 0, columns);
  const Tensor b = transposed ? matrix.mT() : matrix;
  const Tensor term = addend ? *addend : a.new_zeros({});
  return b.dim() == 2 ? at::addmm(term, a, b, beta, alpha) : at::baddbmm(term, a, b, beta, alpha);
}

Tensor tuned(const OptionalTensor& addend, const Tensor& a, const Tensor& blocks, int64_t columns, bool transposed,
             const Scalar& beta, const Scalar& alpha) {
  check_blocks(blocks, columns);
  const bool batched = blocks.dim() == 4;
  c10::DimVector shape(batched ? 1 : 0, blocks.size(0));
  shape.append({transposed ? columns : blocks.size(-2), transposed ? blocks.size(-2) : columns});
  const Affine affine{addend.value_or(Tensor()), beta, alpha};
  const bool native = has_native_products(a.scalar_type()) && a.dim() >= 2 && a.size(-2) > kUnpackRows;
  if (native || blocks.stride(-1) != 1 || !is_gemm(a, shape, blocks.scalar_type(), affine)) {
    return plain(addend, a, blocks, columns, transposed, beta, alpha);
  }
  const kernels::Matrix b{blocks.const_data_ptr(), transposed, batched ? blocks.stride(0) : 0, blocks.stride(-2),
                          blocks.stride(-3)};
  return gemm(a, b, shape.back(), affine);
}

const bool registered = Operator(
                            "npu::_npu_matmul_nz(Tensor? addend, Tensor a, Tensor blocks, int columns, "
                            "bool transposed, Scalar beta, Scalar alpha) -> Tensor")
                            .shapes<plain>()
                            .plain<plain>()
                            .cpu<tuned>()
                            .done();

}  // namespace
}  // namespace torch_npu::ops::this_file
