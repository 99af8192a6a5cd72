// y = (input.permute(perm_x1) @ weight.permute(perm_x2) + bias).permute(perm_y), which by default is [m, batch, n].
// A scale [batch * n] makes it int8 [m, 1, batch * n]. A split factor f makes it [f, m, batch * n / f].
#include <ATen/ExpandUtils.h>

#include <array>

#include "ops/matmul/cublas.h"
#include "ops/matmul/gemm.h"
#include "ops/operator.h"
#include "ops/quant/encoding.h"

namespace torch_npu::ops::this_file {
namespace {

constexpr const char* kOp = "npu_transpose_batchmatmul";

using Order = std::array<int64_t, 3>;
constexpr Order kUnchanged{0, 1, 2};
constexpr Order kRowsFirst{1, 0, 2};

Order parse_order(const char* name, at::OptionalIntArrayRef given, const Order& otherwise) {
  const c10::IntArrayRef order = given.value_or(c10::IntArrayRef(otherwise));
  TORCH_CHECK(std::ranges::is_permutation(order, kUnchanged), kOp, ": ", name,
              " should be a permutation of [0, 1, 2], but got ", order);
  return {order[0], order[1], order[2]};
}

Tensor operand(const char* name, const Tensor& tensor, const Order& order) {
  TORCH_CHECK(kernel_dtype(tensor) || tensor.scalar_type() == at::kDouble, kOp, ": ", name,
              "'s type supported for float16, float32 and bfloat16, but got ", tensor.scalar_type());
  check_rank(kOp, name, tensor, 3);
  return tensor.permute(order);
}

struct Problem {
  // Also checks the arguments.
  Tensor output() const {
    TORCH_CHECK(b.scalar_type() == a.scalar_type(), kOp, ": expected weight to be ", a.scalar_type(),
                " like input, but got ", b.scalar_type());
    TORCH_CHECK(a.sym_size(0) == b.sym_size(0) && a.sym_size(2) == b.sym_size(1), kOp,
                ": expected input and weight to be [batch, m, k] and [batch, k, n] once permuted, but got ",
                a.sym_sizes(), " and ", b.sym_sizes());
    const c10::SymDimVector sums{a.sym_size(0), a.sym_size(1), b.sym_size(2)};
    check_output_size(kOp, sums);
    if (bias.defined()) {
      check_floating(kOp, "bias", bias);
      TORCH_CHECK(at::is_expandable_to(bias.sym_sizes(), sums), kOp, ": expected bias to broadcast to shape ",
                  c10::SymIntArrayRef(sums), ", but got ", bias.sym_sizes());
    }
    if (!scale.defined() && splits == 1) {
      return new_output(a, {sums[order[0]], sums[order[1]], sums[order[2]]});
    }
    TORCH_CHECK(order == kRowsFirst, kOp, ": perm_y should be [1, 0, 2] with a scale or a batch_split_factor, but got ",
                c10::IntArrayRef(order));
    const c10::SymInt columns = sums[0] * sums[2];
    TORCH_CHECK(splits >= 1 && columns % splits == 0, kOp,
                ": expected batch_split_factor to be a positive divisor of batch * n = ", columns, ", but got ",
                splits);
    if (scale.defined()) {
      check_scale(kOp, "scale", scale);
      check_channels(kOp, "scale", scale, columns);
    }
    const at::ScalarType dtype = scale.defined() ? at::kChar : a.scalar_type();
    return splits == 1 ? new_output(a, {sums[1], 1, columns}, dtype)
                       : new_output(a, {splits, sums[1], columns / splits}, dtype);
  }

  // [batch, m, n], in the compute dtype if there is anything left to add or to scale.
  Tensor product(Path path) const {
    if (path == Path::kPlain) {
      return widen(a).bmm(widen(b));
    }
    const bool wide = bias.defined() || scale.defined();
    if (a.is_cuda()) {
      return wide && a.numel() > 0 ? cublas::wide_product(a, b) : a.bmm(b);
    }
    const Tensor left = wide ? widen(a) : a;
    const Tensor right = wide ? widen(b) : b;
    return prefers_gemm(left, right, {}) ? gemm(left, right, {}) : left.bmm(right);
  }

  void finish(const Tensor& sums, const Tensor& out) const {
    Tensor y = (bias.defined() ? sums + bias : sums).permute(order);
    if (scale.defined()) {
      y = y.flatten(1) * matrix_unit_scale(scale);
      const Tensor offset = matrix_unit_offset(scale, {});
      y = round_to(offset.defined() ? y + offset : y, at::kChar);
    }
    const Tensor rows = splits == 1 ? out : out.transpose(0, 1);
    rows.copy_(y.reshape(rows.sizes()));
  }

  Tensor a;      // [batch, m, k]
  Tensor b;      // [batch, k, n]
  Tensor bias;   // may be undefined
  Tensor scale;  // likewise
  Order order;
  int64_t splits;
};

template <Path kPath>
Tensor run(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& scale,
           at::OptionalIntArrayRef perm_x1, at::OptionalIntArrayRef perm_x2, at::OptionalIntArrayRef perm_y,
           std::optional<int64_t> batch_split_factor) {
  const Problem problem{operand("input", input, parse_order("perm_x1", perm_x1, kUnchanged)),
                        operand("weight", weight, parse_order("perm_x2", perm_x2, kUnchanged)),
                        bias.value_or(Tensor()),
                        scale.value_or(Tensor()),
                        parse_order("perm_y", perm_y, kRowsFirst),
                        batch_split_factor.value_or(1)};
  Tensor out = problem.output();
  if (kPath != Path::kShapes && out.numel() > 0) {
    problem.finish(problem.product(kPath), out);
  }
  return out;
}

const bool registered =
    Operator(
        "npu::npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, "
        "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor")
        .shapes<run<Path::kShapes>>()
        .plain<run<Path::kPlain>>()
        .cpu<run<Path::kTuned>>()
        .cuda<run<Path::kTuned>>()
        .done();

}  // namespace
}  // namespace torch_npu::ops::this_file
