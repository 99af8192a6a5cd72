// With t the per-token scale, the modes are:
//   weight only    x @ ((w + antiquant_offset) * antiquant_scale) + bias
//   int8 x int8    (x @ w + int32 bias) * scale * t + floating bias + offset
//   int4 x int4    x @ (w * scale) * t + bias + offset
//   int8 x int4    ((x - 8) @ (w * scale) + bias + sum(x) * offset) * t
// The chip cuts an int8 x into two int4 halves, which takes 8 from it. The caller of the last mode makes up for that
// with a bias of 8 * sum(w * scale).
#include "ops/matmul/grouped_quantized.h"

#include "ops/quant/product.h"

namespace torch_npu::ops {
namespace {

constexpr const char* kOp = GroupedProblem::kOp;

void check_one_dtype(const char* name, at::TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_floating_point() || tensor.itemsize() > 1, kOp,
                                ": 8-bit and 4-bit floats are not implemented, but ", name, " is ",
                                tensor.scalar_type());
    TORCH_CHECK(tensor.scalar_type() == tensors[0].scalar_type(), kOp, ": expected every tensor of ", name, " to be ",
                tensors[0].scalar_type(), ", but got ", tensor.scalar_type());
  }
}

void check_all_floating(const char* name, at::TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    check_floating(kOp, name, tensor);
  }
}

void check_absent(const GroupedProblem& problem, const char* name, at::TensorList tensors) {
  TORCH_CHECK(tensors.empty(), kOp, ": expected no ", name, " for x of ", problem.x[0].scalar_type(), " and weight of ",
              problem.weight[0].scalar_type(), ", but got one");
}

void check_floating_x(const GroupedProblem& problem, at::ScalarType output) {
  const ColumnTerms<at::TensorList>& terms = problem.terms;
  check_all_floating("x", problem.x);
  check_all_floating("bias", terms.bias);
  check_absent(problem, "scale", terms.scale);
  check_absent(problem, "offset", terms.offset);
  check_absent(problem, "per_token_scale", problem.per_token_scale);
  TORCH_CHECK(at::isFloatingType(output), kOp, ": expected a floating-point output_dtype for x of ",
              problem.x[0].scalar_type(), ", but got ", output);
  if (problem.weight[0].is_floating_point()) {
    TORCH_CHECK(problem.weight[0].scalar_type() == problem.x[0].scalar_type(), kOp, ": expected weight to be ",
                problem.x[0].scalar_type(), " like x, or quantised, but got ", problem.weight[0].scalar_type());
    check_absent(problem, "antiquant_scale", terms.antiquant_scale);
    check_absent(problem, "antiquant_offset", terms.antiquant_offset);
    return;
  }
  integer_dtype(kOp, "weight", problem.weight[0]);
  TORCH_CHECK(!terms.antiquant_scale.empty(), kOp, ": expected antiquant_scale for quantised weights, but got None");
  check_all_floating("antiquant_scale", terms.antiquant_scale);
  check_all_floating("antiquant_offset", terms.antiquant_offset);
  for (size_t i = 0; i < terms.antiquant_offset.size(); ++i) {
    check_shape(kOp, "antiquant_offset", terms.antiquant_offset[i], terms.antiquant_scale[i].sym_sizes());
  }
}

void check_integer_x(const GroupedProblem& problem, at::ScalarType output) {
  const ColumnTerms<at::TensorList>& terms = problem.terms;
  const bool int4_x = integer_dtype(kOp, "x", problem.x[0]) == kInt4;
  const bool int4_weight = integer_dtype(kOp, "weight", problem.weight[0]) == kInt4;
  TORCH_CHECK(int4_weight || !int4_x, kOp, ": expected int4 weights for an int4 x, but got int8");
  check_absent(problem, "antiquant_scale", terms.antiquant_scale);
  check_absent(problem, "antiquant_offset", terms.antiquant_offset);
  check_all_floating("offset", terms.offset);
  check_all_floating("per_token_scale", problem.per_token_scale);
  const bool integer_bias = !terms.bias.empty() && terms.bias[0].scalar_type() == at::kInt;
  if (int4_weight || !integer_bias) {
    check_all_floating("bias", terms.bias);
  }
  TORCH_CHECK(at::isFloatingType(output) || (!int4_weight && (output == at::kChar || output == at::kInt)), kOp,
              ": expected output_dtype to be floating, or int8 or int32 for int8 weights, but got ", output);
  if (output == at::kInt) {
    TORCH_CHECK(terms.scale.empty() && terms.offset.empty() && problem.per_token_scale.empty() &&
                    (terms.bias.empty() || integer_bias),
                kOp, ": expected at most an int32 bias for an int32 output, but got scales or floating-point terms");
    return;
  }
  TORCH_CHECK(!terms.scale.empty(), kOp, ": expected scale for an output of ", output, ", but got None");
  for (const Tensor& scale : terms.scale) {
    check_scale(kOp, "scale", scale);
    const bool has_blocks = scale.dim() == problem.weight[0].dim() && scale.sym_size(-2) != 1;
    TORCH_CHECK(int4_weight || !has_blocks, kOp, ": expected one row of scale for each int8 weight, but got shape ",
                scale.sym_sizes());
  }
}

Tensor only_row(const Tensor& term) { return term.defined() ? term[0] : term; }

QuantizedWeight scaled_weight(const Tensor& values, const Tensor& scale, const Tensor& offset, int64_t k) {
  return {values, scale, offset, scale.size(0) == 1 ? 0 : k / scale.size(0)};
}

void multiply_int8(Path path, const Group& group) {
  const Tensor bias = only_row(group.terms.bias);
  const Tensor scale = only_row(group.terms.scale);
  Epilogue epilogue{.scale = scale.defined() ? unpack_scale(scale) : scale,
                    .row_scale = group.per_token_scale,
                    .offset = only_row(group.terms.offset)};
  if (group.out.scalar_type() == at::kChar && !epilogue.offset.defined()) {
    epilogue.offset = matrix_unit_offset(scale, std::nullopt);
  }
  if (bias.defined() && bias.is_floating_point()) {
    epilogue.add_offset(bias);
  } else {
    epilogue.bias = bias;
  }
  int8_product(path, group.x, group.weight, epilogue, group.out);
}

void multiply_int4(Path path, const Group& group) {
  const bool int4_x = group.x.scalar_type() == at::kInt;
  const Tensor x = (int4_x ? unpack_int4(group.x) : group.x).to(at::kFloat);
  const QuantizedWeight weight = scaled_weight(group.weight, unpack_scale(group.terms.scale), {}, x.size(1));
  const Tensor bias = only_row(group.terms.bias);
  const Tensor offset = only_row(group.terms.offset);
  if (int4_x) {
    Epilogue epilogue{.row_scale = group.per_token_scale, .offset = offset};
    epilogue.add_offset(bias);
    dequantized_product(path, x, weight, epilogue, group.out);
    return;
  }
  // Without the bias there is nothing to make up for.
  const Tensor shifted = bias.defined() ? x - 8 : x;
  if (!offset.defined()) {
    dequantized_product(path, shifted, weight, {.bias = bias, .row_scale = group.per_token_scale}, group.out);
    return;
  }
  const Tensor sums = new_output(x, group.out.sym_sizes());
  dequantized_product(path, shifted, weight, {.bias = bias}, sums);
  sums.addcmul_(x.sum(1, /*keepdim=*/true), offset);
  group.out.copy_(group.per_token_scale.defined() ? sums * group.per_token_scale.unsqueeze(1) : sums);
}

}  // namespace

void check_grouped_dtypes(const GroupedProblem& problem, at::ScalarType output) {
  check_one_dtype("x", problem.x);
  check_one_dtype("weight", problem.weight);
  check_one_dtype("bias", problem.terms.bias);
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isFloatingType(output) || at::elementSize(output) > 1, kOp,
                              ": 8-bit and 4-bit floats are not implemented, but output_dtype is ", output);
  TORCH_CHECK_NOT_IMPLEMENTED(!problem.splits_depth || problem.weight[0].is_floating_point(), kOp,
                              ": group_type=2 with quantised weights, of Ascend 950, is not implemented");
  problem.x[0].is_floating_point() ? check_floating_x(problem, output) : check_integer_x(problem, output);
}

void multiply_quantized(Path path, const Group& group) {
  if (group.x.is_floating_point()) {
    const QuantizedWeight weight =
        scaled_weight(group.weight, group.terms.antiquant_scale, group.terms.antiquant_offset, group.x.size(1));
    dequantized_product(path, group.x, weight, {.bias = only_row(group.terms.bias)}, group.out);
  } else if (group.weight.scalar_type() == at::kChar) {
    multiply_int8(path, group);
  } else {
    multiply_int4(path, group);
  }
}

}  // namespace torch_npu::ops
