#include "ops/matmul/gemm.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>

namespace torch_npu::ops {
namespace {

constexpr int64_t kThinRows = kernels::ThinGemm::kMaxRows;

bool is_unit(const Tensor& matrix, int64_t dim) { return matrix.stride(dim) == 1 || matrix.size(dim) == 1; }

kernels::Matrix describe(const Tensor& matrix, bool transposed) {
  return {matrix.const_data_ptr(), transposed, matrix.dim() == 3 ? matrix.stride(0) : 0,
          matrix.stride(transposed ? -1 : -2)};
}

c10::DimVector product_shape(const Tensor& a, int64_t n) {
  c10::DimVector shape(a.sizes());
  shape.back() = n;
  return shape;
}

}  // namespace

Tensor with_lines(const Tensor& matrix) {
  return is_unit(matrix, -1) || is_unit(matrix, -2) ? matrix : matrix.contiguous();
}

// A single column is read as one long line.
kernels::Matrix describe(const Tensor& matrix) {
  return describe(matrix, is_unit(matrix, -2) && (!is_unit(matrix, -1) || matrix.size(-1) == 1));
}

bool has_native_products(at::ScalarType dtype) {
  const kernels::Processor& processor = kernels::processor();
  const bool native = dtype == at::kBFloat16 ? processor.bf16_products : dtype == at::kHalf && processor.fp16_products;
  return native && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
}

bool is_gemm(const Tensor& a, c10::IntArrayRef b, at::ScalarType b_dtype, const Affine& affine) {
  const bool matrices = a.dim() == 2 ? b.size() == 2 : a.dim() == 3 && b.size() == 3 && a.size(0) == b[0];
  if (!matrices || !kernel_dtype(a) || b_dtype != a.scalar_type() || a.size(-1) != b[b.size() - 2] || a.numel() == 0 ||
      b.back() == 0 || affine.alpha.isComplex() || affine.beta.isComplex()) {
    return false;
  }
  return !affine.addend.defined() || (affine.addend.scalar_type() == a.scalar_type() &&
                                      at::is_expandable_to(affine.addend.sizes(), product_shape(a, b.back())));
}

bool prefers_gemm(const Tensor& a, const Tensor& b, const Affine& affine) {
  if (!is_gemm(a, b.sizes(), b.scalar_type(), affine)) {
    return false;
  }
  const double products = static_cast<double>(a.size(-2) * a.size(-1)) * static_cast<double>(b.size(-1));
  if (a.scalar_type() == at::kFloat) {
    // PyTorch's BLAS on x86 is tuned for Intel's processors, and has special kernels for small matrices.
    return kernels::processor().amd && products >= 0x1p22;
  }
  // Small products never reach those instructions, and thin ones gain nothing from them.
  return products < 0x1p15 || std::min(a.size(-2), b.size(-1)) <= kThinRows || !has_native_products(a.scalar_type());
}

Tensor gemm(const Tensor& a, const Tensor& b, const Affine& affine) {
  // Few columns are few rows of the transposed product.
  if (b.size(-1) <= kThinRows && b.size(-1) < a.size(-2)) {
    Affine transposed = affine;
    if (affine.addend.defined()) {
      transposed.addend = affine.addend.expand(product_shape(a, b.size(-1))).mT();
    }
    return gemm(b.mT(), a.mT(), transposed).mT().clone(at::MemoryFormat::Contiguous);
  }
  const Tensor right = with_lines(b);
  return gemm(a, describe(right), b.size(-1), affine);
}

Tensor gemm(const Tensor& a, const kernels::Matrix& b, int64_t n, const Affine& affine) {
  const auto dtype = kernel_dtype(a);
  TORCH_INTERNAL_ASSERT(dtype.has_value());
  Tensor out = at::empty(product_shape(a, n), a.options());
  const Tensor left = with_lines(a);
  Tensor addend;
  if (affine.addend.defined() && affine.beta.toDouble() != 0) {
    addend = affine.addend.expand(out.sizes());
    addend = is_unit(addend, -1) ? addend : addend.contiguous();
  }
  const kernels::Gemm task{.dtype = *dtype,
                           .batch = a.dim() == 3 ? a.size(0) : 1,
                           .m = a.size(-2),
                           .n = n,
                           .k = a.size(-1),
                           .a = describe(left),
                           .b = b,
                           .addend = addend.defined() ? describe(addend, /*transposed=*/false) : kernels::Matrix{},
                           .alpha = affine.alpha.toFloat(),
                           .beta = affine.beta.toFloat(),
                           .out = out.mutable_data_ptr()};
  task.m <= kThinRows ? kernels::launch(kernels::ThinGemm{task}) : kernels::launch(task);
  return out;
}

}  // namespace torch_npu::ops
