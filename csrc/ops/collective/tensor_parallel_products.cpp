// The products of tensor parallelism, each with its collective: all-reduce, all-gather and reduce-scatter.
#include "ops/collective/fused_product.h"
#include "ops/matmul/groups.h"
#include "ops/operator.h"
#include "ops/quant/product.h"

namespace torch_npu::ops::fused_product::this_file {
namespace {

using c10::SymInt;
using OptionalDtype = std::optional<at::ScalarType>;
using OptionalInt = std::optional<int64_t>;

// What one rank multiplies: x1 [m, k] and x2 [k, n]. Any of the other tensors may be undefined.
//   floating x1 and x2     x1 @ x2 + bias
//   floating x1, int8 x2   x1 @ ((x2 + offset) * scale) + bias, where `group` rows of x2 share a row of each
//   int8 x1 and x2         (x1 @ x2 + bias) * scale * row_scale
struct RankProduct {
  Tensor x1;
  Tensor x2;
  Tensor bias{};
  Tensor scale{};
  Tensor row_scale{};
  Tensor offset{};
  int64_t group = 0;

  // `out` is contiguous [m, n].
  void compute(Path path, const Tensor& out) const {
    if (x2.is_floating_point()) {
      multiply_groups(path, {{x1, x2, bias, out}});
    } else if (x1.is_floating_point()) {
      dequantized_product(path, x1, {x2, scale, offset, group}, {.bias = bias}, out);
    } else {
      const Tensor rows = row_scale.defined() ? row_scale.flatten() : row_scale;
      int8_product(path, x1, x2, {.bias = bias, .scale = unpack_scale(scale).flatten(), .row_scale = rows}, out);
    }
  }
};

bool is_int8(const Tensor& tensor) { return tensor.scalar_type() == at::kChar; }

// `name` is that of x1.
void check_operands(const char* op, const char* name, const Tensor& x1, const Tensor& x2, const OptionalTensor& bias) {
  for (const Tensor* operand : {&x1, &x2}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!operand->is_floating_point() || operand->element_size() > 1, op,
                                ": 8-bit and 4-bit floats are not implemented, but got ", operand->scalar_type());
  }
  TORCH_CHECK(is_int8(x1) || x1.is_floating_point(), op, ": expected ", name, " to be floating or int8, but got ",
              x1.scalar_type());
  check_rank(op, "x2", x2, 2);
  TORCH_CHECK(x2.sym_size(0) == x1.sym_size(-1), op, ": expected x2 to have k = ", x1.sym_size(-1),
              " rows, but got shape ", x2.sym_sizes());
  if (bias) {
    check_shape(op, "bias", *bias, {x2.sym_size(1)});
    is_int8(x1) ? check_dtype(op, "bias", *bias, at::kInt) : check_floating(op, "bias", *bias);
  }
}

void check_absent(const char* op, const char* name, const OptionalTensor& tensor, const Tensor& x1, const Tensor& x2) {
  TORCH_CHECK(!tensor, op, ": expected no ", name, " for operands of ", x1.scalar_type(), " and ", x2.scalar_type(),
              ", but got one");
}

const Tensor& required(const char* op, const char* name, const OptionalTensor& tensor) {
  TORCH_CHECK(tensor, op, ": expected ", name, " for an int8 x2, but got None");
  return *tensor;
}

// comm_turn says in how many pieces the chip overlaps the product with the transfer.
void check_settings(const char* op, std::string_view reduce_op, int64_t comm_turn, OptionalText comm_mode) {
  TORCH_CHECK(reduce_op == "sum", op, ": expected reduce_op to be 'sum', but got '", reduce_op, "'");
  TORCH_CHECK(comm_turn >= 0, op, ": expected comm_turn not to be negative, but got ", comm_turn);
  check_comm_mode(op, comm_mode);
}

// The sum over the ranks of product + x3.
namespace all_reduce {

constexpr const char* kOp = "npu_mm_all_reduce_base";

// These arguments reinterpret bytes as types that only later chips have.
void check_own_dtype(const char* name, OptionalInt id, at::ScalarType own) {
  TORCH_CHECK_NOT_IMPLEMENTED(!id || parse_dtype(kOp, name, *id) == own, kOp, ": a ", name, " other than ", own,
                              " is not implemented for these arguments");
}

// Returns the rows of x2 that share a scale, or 0 for all.
int64_t check_antiquant(const Tensor& x2, const Tensor& scale, const OptionalTensor& offset, int64_t group) {
  check_floating(kOp, "antiquant_scale", scale);
  const bool grouped = group > 0 && x2.sym_size(0) > group;
  grouped ? check_shape(kOp, "antiquant_scale", scale, {(x2.sym_size(0) - 1) / group + 1, x2.sym_size(1)})
          : check_channels(kOp, "antiquant_scale", scale, x2.sym_size(1));
  if (offset) {
    check_floating(kOp, "antiquant_offset", *offset);
    check_shape(kOp, "antiquant_offset", *offset, scale.sym_sizes());
  }
  return grouped ? group : 0;
}

void check_comm_scales(const OptionalTensor& first, const OptionalTensor& second, const Tensor& out) {
  TORCH_CHECK(first && second, kOp, ": expected both of comm_quant_scale_1 and comm_quant_scale_2, but got one");
  const SymInt n = out.sym_size(-1);
  first->dim() == 2 ? check_shape(kOp, "comm_quant_scale_1", *first, {1, n})
                    : check_shape(kOp, "comm_quant_scale_1", *first, {n});
  check_shape(kOp, "comm_quant_scale_2", *second, first->sym_sizes());
  check_dtype(kOp, "comm_quant_scale_1", *first, out.scalar_type());
  check_dtype(kOp, "comm_quant_scale_2", *second, out.scalar_type());
}

void sum_over(distributed::Group& group, const Tensor& terms) {
  group.run_now(kOp, [&](Communicator& ranks) { ranks.all_reduce(kOp, terms, {}); });
}

// The chip sends int8 twice: each rank's term in steps of `first`, and then the sum in steps of `second`. All ranks
// have the same steps, so one exact sum of the first integers gives the same result.
void sum_quantized(distributed::Group& group, const Tensor& out, const Tensor& first, const Tensor& second) {
  const Tensor steps = round_to(widen(out) / first, at::kChar).to(at::kInt);
  sum_over(group, steps);
  out.copy_(round_to(steps * (first / second), at::kChar) * second);
}

template <Path kPath>
Tensor compute(const Tensor& x1, const Tensor& x2, std::string_view hcom, std::string_view reduce_op,
               const OptionalTensor& bias, const OptionalTensor& antiquant_scale,
               const OptionalTensor& antiquant_offset, const OptionalTensor& x3, const OptionalTensor& dequant_scale,
               const OptionalTensor& pertoken_scale, const OptionalTensor& comm_quant_scale_1,
               const OptionalTensor& comm_quant_scale_2, int64_t antiquant_group_size, int64_t comm_turn,
               at::OptionalIntArrayRef group_sizes, OptionalInt y_dtype, OptionalInt x1_dtype, OptionalInt x2_dtype,
               OptionalInt dequant_scale_dtype, OptionalInt pertoken_scale_dtype, int64_t comm_quant_mode,
               OptionalText comm_mode) {
  check_settings(kOp, reduce_op, comm_turn, comm_mode);
  TORCH_CHECK_NOT_IMPLEMENTED(
      comm_quant_mode == 0 && (!group_sizes || std::ranges::all_of(*group_sizes, std::logical_not())), kOp,
      ": group_sizes and comm_quant_mode, which are for 8-bit floats, are not implemented");
  TORCH_CHECK(antiquant_group_size >= 0, kOp, ": expected antiquant_group_size not to be negative, but got ",
              antiquant_group_size);
  check_own_dtype("x1_dtype", x1_dtype, x1.scalar_type());
  check_own_dtype("x2_dtype", x2_dtype, x2.scalar_type());
  check_rank(kOp, "x1", x1, 2, 3);
  check_operands(kOp, "x1", x1, x2, bias);
  if (!is_int8(x2)) {
    check_dtype(kOp, "x2", x2, x1.scalar_type());
  }
  if (is_int8(x1) || !is_int8(x2)) {
    check_absent(kOp, "antiquant_scale", antiquant_scale, x1, x2);
    check_absent(kOp, "antiquant_offset", antiquant_offset, x1, x2);
  }
  if (!is_int8(x1)) {
    check_absent(kOp, "dequant_scale", dequant_scale, x1, x2);
    check_absent(kOp, "pertoken_scale", pertoken_scale, x1, x2);
    check_absent(kOp, "comm_quant_scale_1", comm_quant_scale_1, x1, x2);
    check_absent(kOp, "comm_quant_scale_2", comm_quant_scale_2, x1, x2);
  }

  RankProduct product{.x1 = x1, .x2 = x2, .bias = bias.value_or(Tensor())};
  at::ScalarType dtype = x1.scalar_type();
  if (is_int8(x1)) {
    product.scale = required(kOp, "dequant_scale", dequant_scale);
    check_own_dtype("dequant_scale_dtype", dequant_scale_dtype, product.scale.scalar_type());
    check_scale(kOp, "dequant_scale", product.scale);
    check_channels(kOp, "dequant_scale", product.scale, x2.sym_size(1));
    dtype = product.scale.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kHalf;
  } else if (is_int8(x2)) {
    product.scale = required(kOp, "antiquant_scale", antiquant_scale);
    product.offset = antiquant_offset.value_or(Tensor());
    product.group = check_antiquant(x2, product.scale, antiquant_offset, antiquant_group_size);
  }
  if (pertoken_scale) {
    check_own_dtype("pertoken_scale_dtype", pertoken_scale_dtype, pertoken_scale->scalar_type());
    check_dtype(kOp, "pertoken_scale", *pertoken_scale, at::kFloat);
    check_shape(kOp, "pertoken_scale", *pertoken_scale,
                {c10::multiply_integers(x1.sym_sizes().slice(0, x1.dim() - 1))});
    product.row_scale = *pertoken_scale;
  }
  check_own_dtype("y_dtype", y_dtype, dtype);
  c10::SymDimVector shape(x1.sym_sizes());
  shape.back() = x2.sym_size(1);
  check_output_size(kOp, shape);
  Tensor out = new_output(x1, shape, dtype);
  if (x3) {
    check_shape(kOp, "x3", *x3, shape);
    check_dtype(kOp, "x3", *x3, dtype);
  }
  if (comm_quant_scale_1 || comm_quant_scale_2) {
    check_comm_scales(comm_quant_scale_1, comm_quant_scale_2, out);
  }

  if (kPath != Path::kShapes) {
    const auto group = distributed::Group::find(kOp, hcom);
    product.x1 = x1.flatten(0, -2);
    product.compute(kPath, out.flatten(0, -2));
    if (x3) {
      out.add_(*x3);
    }
    if (comm_quant_scale_1 && comm_quant_scale_2) {
      sum_quantized(*group, out, widen(*comm_quant_scale_1), widen(*comm_quant_scale_2));
    } else {
      sum_over(*group, out);
    }
  }
  return out;
}

const bool registered =
    Operator(
        "npu::npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None, "
        "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, Tensor? dequant_scale=None, "
        "Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None, "
        "int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, int? x1_dtype=None, "
        "int? x2_dtype=None, int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0, "
        "str? comm_mode=None) -> Tensor")
        .shapes<compute<Path::kShapes>>()
        .plain<compute<Path::kPlain>>()
        .cpu<compute<Path::kTuned>>()
        .cuda<compute<Path::kTuned>>()
        .done();

}  // namespace all_reduce

// The arguments that the all-gather and the reduce-scatter have in common.
struct Sharded {
  const Tensor& x1;
  const Tensor& x2;
  int64_t world_size;
  const OptionalTensor& bias;
  const OptionalTensor& x1_scale;
  const OptionalTensor& x2_scale;
  OptionalDtype output_dtype;

  // Returns the dtype of the product. As upstream, output_dtype counts only beside a floating x2_scale.
  at::ScalarType check(const char* op) const {
    check_choice(op, "world_size", world_size, 1, kMostRanks);
    check_rank(op, "input", x1, 2);
    check_operands(op, "input", x1, x2, bias);
    check_dtype(op, "x2", x2, x1.scalar_type());
    if (!is_int8(x1)) {
      check_absent(op, "x1_scale", x1_scale, x1, x2);
      check_absent(op, "x2_scale", x2_scale, x1, x2);
      return x1.scalar_type();
    }
    if (x1_scale) {
      check_dtype(op, "x1_scale", *x1_scale, at::kFloat);
      x1_scale->dim() == 1 ? check_shape(op, "x1_scale", *x1_scale, {x1.sym_size(0)})
                           : check_shape(op, "x1_scale", *x1_scale, {x1.sym_size(0), 1});
    }
    const Tensor& scale = required(op, "x2_scale", x2_scale);
    check_scale(op, "x2_scale", scale);
    check_channels(op, "x2_scale", scale, x2.sym_size(1));
    const at::ScalarType dtype = scale.scalar_type() == at::kLong ? at::kHalf : output_dtype.value_or(at::kBFloat16);
    TORCH_CHECK(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, op,
                ": expected output_dtype to be float16, bfloat16 or float32, but got ", dtype);
    return dtype;
  }

  RankProduct product() const {
    return {x1, x2, bias.value_or(Tensor()), x2_scale.value_or(Tensor()), x1_scale.value_or(Tensor())};
  }
};

// The product of all ranks' rows, in rank order, with this rank's x2. The second result is those rows.
namespace all_gather {

constexpr const char* kOp = "npu_all_gather_base_mm";

Tensor new_gathered(const Tensor& own, int64_t world_size) {
  c10::SymDimVector shape(own.sym_sizes());
  shape[0] *= world_size;
  check_output_size(kOp, shape);
  return new_output(own, shape);
}

Tensor gather(distributed::Group& group, const Tensor& own) {
  Tensor all = new_gathered(own, group.size());
  group.run_now(kOp, [&](Communicator& ranks) { ranks.all_gather(kOp, all.tensor_split(ranks.size()), own); });
  return all;
}

template <Path kPath>
std::tuple<Tensor, Tensor> compute(const Tensor& self, const Tensor& x2, std::string_view hcom, int64_t world_size,
                                   const OptionalTensor& bias, const OptionalTensor& x1_scale,
                                   const OptionalTensor& x2_scale, int64_t gather_index, bool gather_output,
                                   int64_t comm_turn, OptionalDtype output_dtype, OptionalText comm_mode) {
  check_settings(kOp, "sum", comm_turn, comm_mode);
  check_choice(kOp, "gather_index", gather_index, 0, 1);
  TORCH_CHECK_NOT_IMPLEMENTED(gather_index == 0, kOp, ": gather_index=1 is not implemented, here or on the chip");
  const Sharded args{self, x2, world_size, bias, x1_scale, x2_scale, output_dtype};
  const at::ScalarType dtype = args.check(kOp);
  check_output_size(kOp, {world_size, self.sym_size(0), x2.sym_size(1)});
  const Tensor out = new_output(self, {self.sym_size(0) * world_size, x2.sym_size(1)}, dtype);

  RankProduct product = args.product();
  if (kPath == Path::kShapes) {
    product.x1 = new_gathered(self, world_size);
  } else {
    const auto group = find_group(kOp, hcom, "world_size", world_size);
    product.x1 = gather(*group, self);
    if (x1_scale) {
      product.row_scale = gather(*group, *x1_scale);
    }
    product.compute(kPath, out);
  }
  return {out, gather_output ? product.x1 : new_output(self, {0})};
}

const bool registered =
    Operator(
        "npu::npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None, "
        "Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool gather_output=True, int comm_turn=0, "
        "ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)")
        .shapes<compute<Path::kShapes>>()
        .plain<compute<Path::kPlain>>()
        .cpu<compute<Path::kTuned>>()
        .cuda<compute<Path::kTuned>>()
        .done();

}  // namespace all_gather

// This rank's share of the rows of the sum of all ranks' products.
namespace reduce_scatter {

constexpr const char* kOp = "npu_mm_reduce_scatter_base";

template <Path kPath>
Tensor compute(const Tensor& self, const Tensor& x2, std::string_view hcom, int64_t world_size,
               std::string_view reduce_op, const OptionalTensor& bias, const OptionalTensor& x1_scale,
               const OptionalTensor& x2_scale, int64_t comm_turn, OptionalDtype output_dtype, OptionalText comm_mode) {
  check_settings(kOp, reduce_op, comm_turn, comm_mode);
  const Sharded args{self, x2, world_size, bias, x1_scale, x2_scale, output_dtype};
  const at::ScalarType dtype = args.check(kOp);
  TORCH_CHECK(self.sym_size(0) % world_size == 0, kOp,
              ": expected the rows of input to be divisible by world_size = ", world_size, ", but got shape ",
              self.sym_sizes());
  check_output_size(kOp, {self.sym_size(0), x2.sym_size(1)});
  Tensor out = new_output(self, {self.sym_size(0) / world_size, x2.sym_size(1)}, dtype);

  if (kPath != Path::kShapes) {
    const auto group = find_group(kOp, hcom, "world_size", world_size);
    const Tensor term = new_output(out, {self.size(0), x2.size(1)});
    args.product().compute(kPath, term);
    group->run_now(kOp,
                   [&](Communicator& ranks) { ranks.reduce_scatter(kOp, out, term.tensor_split(world_size), {}); });
  }
  return out;
}

const bool registered =
    Operator(
        "npu::npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum', "
        "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int comm_turn=0, "
        "ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor")
        .shapes<compute<Path::kShapes>>()
        .plain<compute<Path::kPlain>>()
        .cpu<compute<Path::kTuned>>()
        .cuda<compute<Path::kTuned>>()
        .done();

}  // namespace reduce_scatter
}  // namespace
}  // namespace torch_npu::ops::fused_product::this_file
