// y = softmax(mask ? -10000 : x * scale) over the last dimension. A row that is all masked is therefore uniform.
// With fixed_triu_mask, the mask is replaced by one of the elements above the diagonal of x's last two dimensions.
#include "kernels/masked_softmax.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "ops/common.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using at::Scalar;

// `x` is the input or the result.
Tensor checked_output(const char* op, const char* name, const Tensor& x, const Tensor& mask, const Scalar& scale,
                      bool triu) {
  check_floating(op, name, x);
  TORCH_CHECK(x.dim() >= (triu ? 2 : 1), op, ": expected ", name, " to have ", triu ? "rows and columns" : "columns",
              ", but got shape ", x.sym_sizes());
  TORCH_CHECK(!scale.isComplex(), op, ": expected a real scale, but got ", scale);
  TORCH_CHECK(mask.scalar_type() == at::kBool, op, ": expected mask to be bool, but got ", mask.scalar_type());
  TORCH_CHECK(triu || at::is_expandable_to(mask.sym_sizes(), x.sym_sizes()), op,
              ": expected mask to broadcast to shape ", x.sym_sizes(), ", but got ", mask.sym_sizes());
  check_output_size(op, x.sym_sizes());
  return new_output(x, x.sym_sizes());
}

// Of an x that is not empty.
Tensor effective_mask(const Tensor& x, const Tensor& mask, bool triu) {
  return triu ? at::ones({x.size(-2), x.size(-1)}, x.options().dtype(at::kBool)).triu_(1) : mask;
}

// The mask as the kernels see it. It is not copied for the rows that share it.
class KernelMask {
 public:
  KernelMask(const Tensor& x, Tensor mask) {
    for (int64_t dim = 0; dim < mask.dim() - 1; ++dim) {
      if (mask.stride(dim) == 0) {
        mask = mask.narrow(dim, 0, 1);
      }
    }
    c10::DimVector shape(mask.dim() == 0 ? c10::IntArrayRef() : mask.sizes().slice(0, mask.dim() - 1));
    const Tensor numbers = at::arange(c10::multiply_integers(shape), x.options().dtype(at::kLong));
    rows_ = numbers.view(shape).expand(x.sizes().slice(0, x.dim() - 1)).contiguous();
    shape.push_back(x.size(-1));
    bytes_ = mask.expand(shape).contiguous();
  }

  kernels::MaskedRows shape(kernels::Dtype dtype, const Scalar& scale) const {
    return {dtype,
            rows_.numel(),
            bytes_.size(-1),
            static_cast<float>(scale.toDouble()),
            static_cast<const int8_t*>(bytes_.const_data_ptr()),
            rows_.const_data_ptr<int64_t>()};
  }

 private:
  Tensor bytes_;
  Tensor rows_;
};

namespace backward {

constexpr const char* kOp = "npu_scaled_masked_softmax_backward";

Tensor output(const Tensor& y_grad, const Tensor& y, const Tensor& mask, const Scalar& scale, bool triu) {
  check_gradient(kOp, "y_grad", y_grad, y);
  return checked_output(kOp, "y", y, mask, scale, triu);
}

Tensor plain(const Tensor& y_grad, const Tensor& y, const Tensor& mask, const Scalar& scale, bool triu) {
  Tensor dx = output(y_grad, y, mask, scale, triu);
  if (dx.numel() == 0) {
    return dx;
  }
  const Tensor dy = widen(y_grad).contiguous();
  const Tensor p = widen(y).contiguous();
  return dx.copy_(
      ((dy - (dy * p).sum(-1, /*keepdim=*/true)) * p * scale).masked_fill_(effective_mask(y, mask, triu), 0));
}

Tensor tuned(const Tensor& y_grad, const Tensor& y, const Tensor& mask, const Scalar& scale, bool triu) {
  const auto dtype = kernel_dtype(y);
  if (!dtype || y.numel() == 0) {
    return plain(y_grad, y, mask, scale, triu);
  }
  Tensor dx = output(y_grad, y, mask, scale, triu);
  const KernelMask rows(y, effective_mask(y, mask, triu));
  const Tensor dy = y_grad.contiguous();
  const Tensor p = y.contiguous();
  kernels::launch(kernels::MaskedSoftmaxBackward{rows.shape(*dtype, scale), dy.const_data_ptr(), p.const_data_ptr(),
                                                 dx.mutable_data_ptr()});
  return dx;
}

const bool registered = Operator(
                            "npu::npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, "
                            "Scalar scale, bool fixed_triu_mask) -> Tensor")
                            .shapes<output>()
                            .plain<plain>()
                            .cpu<tuned>()
                            .done();

}  // namespace backward

namespace forward {

Tensor output(const Tensor& x, const Tensor& mask, const Scalar& scale, bool triu) {
  return checked_output("npu_scaled_masked_softmax", "x", x, mask, scale, triu);
}

Tensor plain(const Tensor& x, const Tensor& mask, const Scalar& scale, bool triu) {
  Tensor y = output(x, mask, scale, triu);
  if (y.numel() == 0) {
    return y;
  }
  return y.copy_((widen(x) * scale).masked_fill_(effective_mask(x, mask, triu), kernels::kMaskedScore).softmax(-1));
}

Tensor tuned(const Tensor& x, const Tensor& mask, const Scalar& scale, bool triu) {
  const auto dtype = kernel_dtype(x);
  if (!dtype || x.numel() == 0) {
    return plain(x, mask, scale, triu);
  }
  Tensor y = output(x, mask, scale, triu);
  const KernelMask rows(x, effective_mask(x, mask, triu));
  const Tensor scores = x.contiguous();
  kernels::launch(kernels::MaskedSoftmax{rows.shape(*dtype, scale), scores.const_data_ptr(), y.mutable_data_ptr()});
  return y;
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward::plain)>("npu::npu_scaled_masked_softmax_backward");
  const std::vector<c10::IValue>& args = saved.arguments;
  return {op.call(saved.grads[0], saved.results[0], args[1].toTensor(), args[2].toScalar(), args[3].toBool())};
}

// x is as large as anything that a model holds, so only the result is kept for the backward pass.
const bool registered =
    Operator(
        "npu::npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor")
        .shapes<output>()
        .plain<plain>()
        .cpu<tuned>()
        .done({.arguments = {0}, .formula = gradient, .saved_results = {0}, .sizes_only = {0}});

}  // namespace forward

}  // namespace
}  // namespace torch_npu::ops::this_file
