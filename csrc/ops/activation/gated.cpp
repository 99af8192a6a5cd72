// Gated linear units. x is halved along a dimension into a gate and a value, and  y = f(gate) * value.
#include <ATen/ops/cat.h>

#include "ops/activation/activation.h"
#include "ops/indices.h"
#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::activation::this_file {
namespace {

struct Unit {
  const char* op;
  Activation f;
  int64_t dim;
  bool gate_first;
  bool keeps_activated = false;  // f(gate) is a result too, and the backward pass is given it
};

// Checks x and dim, and returns the shape of a half.
c10::SymDimVector half_shape(const char* op, const Tensor& x, int64_t dim) {
  check_floating(op, "the input", x);
  TORCH_CHECK(dim >= -x.dim() && dim < x.dim(), op, ": expected dim to be a dimension of shape ", x.sym_sizes(),
              ", but got ", dim);
  TORCH_CHECK(x.sym_size(dim) % 2 == 0, op, ": expected dimension ", dim, " to be divisible by 2, but got shape ",
              x.sym_sizes());
  c10::SymDimVector shape(x.sym_sizes());
  shape[c10::maybe_wrap_dim(dim, x.dim())] /= 2;
  return shape;
}

// x as a matrix, whose columns start at dim.
std::pair<int64_t, int64_t> rows_and_columns(const Tensor& x, int64_t dim) {
  const int64_t first = c10::maybe_wrap_dim(dim, x.dim());
  return {c10::multiply_integers(x.sizes().slice(0, first)), c10::multiply_integers(x.sizes().slice(first))};
}

std::pair<Tensor, Tensor> gate_and_value(const Unit& unit, const Tensor& x) {
  const std::vector<Tensor> halves = widen(x).tensor_split(2, unit.dim);
  return {halves[unit.gate_first ? 0 : 1], halves[unit.gate_first ? 1 : 0]};
}

// The three implementations of both directions. `activated` is undefined unless the unit keeps it.
struct Shapes {
  static std::tuple<Tensor, Tensor> forward(const Unit& unit, const Tensor& x) {
    const c10::SymDimVector shape = half_shape(unit.op, x, unit.dim);
    return {new_output(x, shape), unit.keeps_activated ? new_output(x, shape) : Tensor()};
  }

  static Tensor backward(const Unit& unit, const Tensor& dy, const Tensor& x, const Tensor& activated) {
    const c10::SymDimVector shape = half_shape(unit.op, x, unit.dim);
    const auto check_half = [&](const char* name, const Tensor& half) {
      check_shape(unit.op, name, half, shape);
      TORCH_CHECK(half.scalar_type() == x.scalar_type(), unit.op, ": expected ", name, " to be ", x.scalar_type(),
                  ", but got ", half.scalar_type());
    };
    check_half("grad_output", dy);
    if (unit.keeps_activated) {
      check_half("gelu", activated);
    }
    return new_output(x, x.sym_sizes());
  }
};

struct Plain {
  static std::tuple<Tensor, Tensor> forward(const Unit& unit, const Tensor& x) {
    const auto [y, kept] = Shapes::forward(unit, x);
    const auto [gate, value] = gate_and_value(unit, x);
    const Tensor activated = activate(unit.f, gate);
    return {y.copy_(activated * value), kept.defined() ? kept.copy_(activated) : kept};
  }

  static Tensor backward(const Unit& unit, const Tensor& dy, const Tensor& x, const Tensor& activated) {
    const Tensor dx = Shapes::backward(unit, dy, x, activated);
    const auto [gate, value] = gate_and_value(unit, x);
    const Tensor grad = widen(dy);
    const Tensor dgate = activate_backward(unit.f, grad * value, gate);
    const Tensor dvalue = grad * (unit.keeps_activated ? widen(activated) : activate(unit.f, gate));
    return dx.copy_(unit.gate_first ? at::cat({dgate, dvalue}, unit.dim) : at::cat({dvalue, dgate}, unit.dim));
  }
};

struct Tuned {
  static kernels::GatedShape shape(const Unit& unit, kernels::Dtype dtype, const Tensor& x) {
    const auto [rows, columns] = rows_and_columns(x, unit.dim);
    return {dtype, unit.f, unit.gate_first, rows, columns / 2};
  }

  static std::tuple<Tensor, Tensor> forward(const Unit& unit, const Tensor& self) {
    const auto dtype = kernel_dtype(self);
    if (!dtype) {
      return Plain::forward(unit, self);
    }
    auto [y, kept] = Shapes::forward(unit, self);
    const Tensor x = self.contiguous();
    Launcher(x).launch(kernels::Gated{shape(unit, *dtype, x), x.const_data_ptr(), y.mutable_data_ptr(),
                                      kept.defined() ? kept.mutable_data_ptr() : nullptr});
    return {std::move(y), std::move(kept)};
  }

  static Tensor backward(const Unit& unit, const Tensor& dy, const Tensor& self, const Tensor& activated) {
    const auto dtype = kernel_dtype(self);
    if (!dtype) {
      return Plain::backward(unit, dy, self, activated);
    }
    Tensor dx = Shapes::backward(unit, dy, self, activated);
    const Tensor grad = dy.contiguous();
    const Tensor x = self.contiguous();
    const Tensor kept = unit.keeps_activated ? activated.contiguous() : Tensor();
    Launcher(x).launch(kernels::GatedBackward{shape(unit, *dtype, x), grad.const_data_ptr(), x.const_data_ptr(),
                                              kept.defined() ? kept.const_data_ptr() : nullptr, dx.mutable_data_ptr()});
    return dx;
  }
};

namespace swiglu {

template <class Run>
Tensor forward(const Tensor& self, int64_t dim) {
  return std::get<0>(Run::forward({"npu_swiglu", Activation::kSilu, dim, /*gate_first=*/true}, self));
}

template <class Run>
Tensor backward(const Tensor& grad_output, const Tensor& self, int64_t dim) {
  return Run::backward({"npu_swiglu_backward", Activation::kSilu, dim, /*gate_first=*/true}, grad_output, self, {});
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward<Plain>)>("npu::npu_swiglu_backward");
  return {op.call(saved.grads[0], saved.arguments[0].toTensor(), saved.arguments[1].toInt())};
}

const bool registered = Operator("npu::npu_swiglu(Tensor self, int dim=-1) -> Tensor")
                            .shapes<forward<Shapes>>()
                            .plain<forward<Plain>>()
                            .cpu<forward<Tuned>>()
                            .cuda<on_gpu<forward<Tuned>>>()
                            .done({.arguments = {0}, .formula = gradient});

const bool registered_backward =
    Operator("npu::npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
        .shapes<backward<Shapes>>()
        .plain<backward<Plain>>()
        .cpu<backward<Tuned>>()
        .cuda<on_gpu<backward<Tuned>>>()
        .done({.arguments = {0, 1}});

}  // namespace swiglu

namespace geglu {

Unit unit(const char* op, int64_t dim, int64_t approximate, bool activate_left) {
  TORCH_CHECK(approximate == 0 || approximate == 1, op, ": expected approximate to be 0 (erf) or 1 (tanh), but got ",
              approximate);
  return {op, approximate == 0 ? Activation::kGelu : Activation::kGeluTanh, dim, activate_left,
          /*keeps_activated=*/true};
}

template <class Run>
std::tuple<Tensor, Tensor> forward(const Tensor& self, int64_t dim, int64_t approximate, bool activate_left) {
  return Run::forward(unit("npu_geglu", dim, approximate, activate_left), self);
}

template <class Run>
Tensor backward(const Tensor& grad_output, const Tensor& self, const Tensor& gelu, int64_t dim, int64_t approximate,
                bool activate_left) {
  return Run::backward(unit("npu_geglu_grad", dim, approximate, activate_left), grad_output, self, gelu);
}

std::vector<Tensor> gradient(const Backward& saved) {
  static const auto op = find_operator<decltype(backward<Plain>)>("npu::npu_geglu_grad");
  const std::vector<c10::IValue>& arguments = saved.arguments;
  return {op.call(saved.grads[0], arguments[0].toTensor(), saved.results[1], arguments[1].toInt(), arguments[2].toInt(),
                  arguments[3].toBool())};
}

const bool registered =
    Operator("npu::npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)")
        .shapes<forward<Shapes>>()
        .plain<forward<Plain>>()
        .cpu<forward<Tuned>>()
        .cuda<on_gpu<forward<Tuned>>>()
        .done({.arguments = {0}, .formula = gradient, .saved_results = {1}});

const bool registered_backward = Operator(
                                     "npu::npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, "
                                     "int approximate=1, bool activate_left=False) -> Tensor")
                                     .shapes<backward<Shapes>>()
                                     .plain<backward<Plain>>()
                                     .cpu<backward<Tuned>>()
                                     .cuda<on_gpu<backward<Tuned>>>()
                                     .done({.arguments = {0, 1, 2}});

}  // namespace geglu

namespace gelu_mul {

constexpr const char* kOp = "npu_gelu_mul";

template <class Run>
Tensor forward(const Tensor& input, std::string_view approximate) {
  return std::get<0>(Run::forward({kOp, parse_gelu(kOp, approximate), /*dim=*/-1, /*gate_first=*/true}, input));
}

const bool registered = Operator("npu::npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor")
                            .shapes<forward<Shapes>>()
                            .plain<forward<Plain>>()
                            .cpu<forward<Tuned>>()
                            .cuda<on_gpu<forward<Tuned>>>()
                            .done();

}  // namespace gelu_mul

// gpt-oss's unit; kernels/activation.h has the formula. All dimensions from dim on are flattened into a row before it
// is split. group_index counts the rows of each expert, and the rows after the last expert's are zero.
namespace clipped_swiglu {

constexpr const char* kOp = "npu_clipped_swiglu";

Tensor output(const Tensor& x, const OptionalTensor& group_index, int64_t dim, double /*alpha*/, double limit,
              double /*bias*/, bool /*interleaved*/) {
  TORCH_CHECK(limit >= 0, kOp, ": expected limit not to be negative, but got ", limit);
  if (const Tensor groups = group_index.value_or(Tensor()); groups.defined()) {
    check_indices(kOp, "group_index", groups);
    check_rank(kOp, "group_index", groups, 1);
  }
  return new_output(x, half_shape(kOp, x, dim));
}

// Returns how many rows are left to compute.
int64_t clear_unused_rows(const Tensor& y, const OptionalTensor& group_index, int64_t dim) {
  const auto [rows, columns] = rows_and_columns(y, dim);
  if (!group_index || !group_index->defined()) {
    return rows;
  }
  int64_t used = 0;
  for (const int64_t count : read_indices(*group_index)) {
    TORCH_CHECK(count >= 0, kOp, ": expected group_index to hold counts of rows, but got ", count);
    used += std::min(count, rows - used);
  }
  y.view({rows, columns}).slice(0, used).zero_();
  return used;
}

Tensor plain(const Tensor& x, const OptionalTensor& group_index, int64_t dim, double alpha, double limit, double bias,
             bool interleaved) {
  Tensor y = output(x, group_index, dim, alpha, limit, bias, interleaved);
  const auto [rows, columns] = rows_and_columns(y, dim);
  const int64_t used = clear_unused_rows(y, group_index, dim);
  const Tensor pairs = interleaved ? x.reshape({rows, columns, 2}).transpose(1, 2) : x.reshape({rows, 2, columns});
  const std::vector<Tensor> halves = widen(pairs.slice(0, 0, used)).unbind(1);
  const Tensor gate = halves[0].clamp_max(limit);
  y.view({rows, columns})
      .slice(0, 0, used)
      .copy_(gate * (gate * alpha).sigmoid() * (halves[1].clamp(-limit, limit) + bias));
  return y;
}

Tensor tuned(const Tensor& self, const OptionalTensor& group_index, int64_t dim, double alpha, double limit,
             double bias, bool interleaved) {
  const auto dtype = kernel_dtype(self);
  if (!dtype) {
    return plain(self, group_index, dim, alpha, limit, bias, interleaved);
  }
  Tensor y = output(self, group_index, dim, alpha, limit, bias, interleaved);
  const Tensor x = self.contiguous();
  kernels::launch(kernels::ClippedSwiglu{*dtype, interleaved, clear_unused_rows(y, group_index, dim),
                                         rows_and_columns(y, dim).second, static_cast<float>(alpha),
                                         static_cast<float>(limit), static_cast<float>(bias), x.const_data_ptr(),
                                         y.mutable_data_ptr()});
  return y;
}

const bool registered =
    Operator(
        "npu::npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
        "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor")
        .shapes<output>()
        .plain<plain>()
        .cpu<tuned>()
        .done();

}  // namespace clipped_swiglu

}  // namespace
}  // namespace torch_npu::ops::activation::this_file
