// The updates of torch_npu.optim, in place on lists of parameters and their states. A list of states that the settings
// do not need is empty. Each starts with grad += weight_decay * param, on a copy.
//
// Upstream composes these of elementwise operators in the parameters' dtype. So half types are not widened here, and
// are rounded after each line of a definition.
#include "kernels/optimizer_steps.h"

#include <array>

#include "ops/launcher.h"
#include "ops/operator.h"

namespace torch_npu::ops::this_file {
namespace {

using at::TensorList;

struct Slot {
  Tensor param;
  Tensor grad;
  Tensor first;
  Tensor second;
  Tensor third;
};

void define(const kernels::SgdRule& r, const Slot& x) {
  Tensor direction = x.grad;
  if (x.first.defined()) {
    r.is_first_step ? x.first.copy_(x.grad) : x.first.mul_(r.momentum).add_(x.grad, 1 - r.dampening);
    direction = r.nesterov ? x.grad.add(x.first, r.momentum) : x.first;
  }
  x.param.add_(direction, -r.lr);
}

void define(const kernels::AdamRule& r, const Slot& x) {
  x.first.mul_(r.beta1).add_(x.grad, 1 - r.beta1);
  x.second.mul_(r.beta2).addcmul_(x.grad, x.grad, 1 - r.beta2);
  const Tensor& square = x.third.defined() ? x.third.clamp_min_(x.second) : x.second;
  const Tensor mean = r.nesterov ? x.first.mul(r.beta1).add_(x.grad, 1 - r.beta1) : x.first;
  x.param.mul_(r.shrink).addcdiv_(mean, square.sqrt().div_(r.root_correction).add_(r.eps), -r.step_size);
}

void define(const kernels::AdadeltaRule& r, const Slot& x) {
  x.first.mul_(r.rho).addcmul_(x.grad, x.grad, 1 - r.rho);
  const Tensor delta = x.second.add(r.eps).sqrt_().div_(x.first.add(r.eps).sqrt_()).mul_(x.grad);
  x.second.mul_(r.rho).addcmul_(delta, delta, 1 - r.rho);
  x.param.add_(delta, -r.lr);
}

void define(const kernels::RmsPropRule& r, const Slot& x) {
  Tensor variance = x.first.mul_(r.alpha).addcmul_(x.grad, x.grad, 1 - r.alpha);
  if (x.third.defined()) {
    x.third.mul_(r.alpha).add_(x.grad, 1 - r.alpha);
    variance = variance.addcmul(x.third, x.third, -1);
  }
  const Tensor root = r.eps_in_root ? variance.add(r.eps).sqrt_() : variance.sqrt().add_(r.eps);
  x.param.mul_(r.shrink);
  if (x.second.defined()) {
    x.second.mul_(r.momentum).addcdiv_(x.grad, root, r.lr_in_momentum ? r.lr : 1);
    x.param.add_(x.second, r.lr_in_momentum ? -1 : -r.lr);
  } else {
    x.param.addcdiv_(x.grad, root, -r.lr);
  }
}

// Any dense order will do, such as channels-last, if all share it.
bool suits_kernel(const Slot& x, c10::Device device) {
  const auto suits = [&](const Tensor& tensor) {
    return !tensor.defined() ||
           (tensor.device() == device &&
            (tensor.is_contiguous() ? x.param.is_contiguous() : tensor.strides() == x.param.strides()));
  };
  return x.param.scalar_type() == at::kFloat && x.param.is_non_overlapping_and_dense() && suits(x.param) &&
         suits(x.grad) && suits(x.first) && suits(x.second) && suits(x.third);
}

kernels::OptimizerArrays arrays_of(const Slot& x) {
  const auto data = [](const Tensor& tensor) { return tensor.defined() ? tensor.mutable_data_ptr<float>() : nullptr; };
  return {x.param.numel(), data(x.param), x.grad.const_data_ptr<float>(), data(x.first), data(x.second), data(x.third)};
}

struct List {
  const char* name = "";
  TensorList tensors{};
  bool is_optional = true;
};

// `lists` are the gradients and up to three states. All are checked before the first write.
std::vector<Slot> slots_of(const char* op, TensorList params, const std::array<List, 4>& lists) {
  for (const List& list : lists) {
    TORCH_CHECK(list.tensors.size() == params.size() || (list.is_optional && list.tensors.empty()), op, ": expected ",
                list.name, " to have ", params.size(), " tensors, as params has, but got ", list.tensors.size());
  }
  std::vector<Slot> slots;
  slots.reserve(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    check_floating(op, "params", params[i]);
    const auto from = [&](const List& list) {
      if (list.tensors.empty()) {
        return Tensor();
      }
      check_gradient(op, list.name, list.tensors[i], params[i]);
      return list.tensors[i];
    };
    slots.push_back({params[i], from(lists[0]), from(lists[1]), from(lists[2]), from(lists[3])});
  }
  return slots;
}

template <class Rule>
void step(Path path, const char* op, const Rule& rule, TensorList params, const std::array<List, 4>& lists) {
  std::vector<kernels::OptimizerArrays> fused;
  for (Slot& slot : slots_of(op, params, lists)) {
    if (path == Path::kTuned && suits_kernel(slot, params[0].device())) {
      if (slot.param.numel() > 0) {
        fused.push_back(arrays_of(slot));
      }
    } else if (path != Path::kShapes) {
      slot.grad = rule.weight_decay == 0 ? slot.grad : slot.grad.add(slot.param, rule.weight_decay);
      define(rule, slot);
    }
  }
  if (!fused.empty()) {
    Launcher(params[0]).launch(kernels::OptimizerStep<Rule>{rule, fused.data(), std::ssize(fused)});
  }
}

template <Path kPath>
void sgd(TensorList params, TensorList grads, TensorList momenta, double lr, double weight_decay, double momentum,
         double dampening, bool nesterov, bool is_first_step) {
  step(kPath, "_npu_sgd_step", kernels::SgdRule{lr, weight_decay, momentum, dampening, nesterov, is_first_step}, params,
       {{{"grads", grads, false}, {"momenta", momenta}}});
}

template <Path kPath>
void adam(TensorList params, TensorList grads, TensorList means, TensorList squares, TensorList largest_squares,
          double step_size, double weight_decay, double shrink, double beta1, double beta2, double root_correction,
          double eps, bool nesterov) {
  step(kPath, "_npu_adam_step",
       kernels::AdamRule{step_size, weight_decay, shrink, beta1, beta2, root_correction, eps, nesterov}, params,
       {{{"grads", grads, false},
         {"means", means, false},
         {"squares", squares, false},
         {"largest_squares", largest_squares}}});
}

template <Path kPath>
void adadelta(TensorList params, TensorList grads, TensorList squares, TensorList update_squares, double lr,
              double weight_decay, double rho, double eps) {
  step(kPath, "_npu_adadelta_step", kernels::AdadeltaRule{lr, weight_decay, rho, eps}, params,
       {{{"grads", grads, false}, {"squares", squares, false}, {"update_squares", update_squares, false}}});
}

template <Path kPath>
void rms_prop(TensorList params, TensorList grads, TensorList squares, TensorList momenta, TensorList means, double lr,
              double weight_decay, double shrink, double alpha, double eps, double momentum, bool eps_in_root,
              bool lr_in_momentum) {
  step(kPath, "_npu_rmsprop_step",
       kernels::RmsPropRule{lr, weight_decay, shrink, alpha, eps, momentum, eps_in_root, lr_in_momentum}, params,
       {{{"grads", grads, false}, {"squares", squares, false}, {"momenta", momenta}, {"means", means}}});
}

template <auto kChecks, auto kDefinition, auto kKernel>
bool define_step(const std::string& name, const std::string& rest) {
  return Operator("npu::" + name + "(Tensor(a!)[] params, Tensor[] grads, " + rest + ") -> ()")
      .shapes<kChecks>()
      .template plain<kDefinition>()
      .template cpu<kKernel>()
      .template cuda<kKernel>()
      .done();
}

using enum Path;

const bool registered =
    define_step<sgd<kShapes>, sgd<kPlain>, sgd<kTuned>>(
        "_npu_sgd_step",
        "Tensor(b!)[] momenta, float lr, float weight_decay, float momentum, float dampening, bool nesterov, "
        "bool is_first_step") &&
    define_step<adam<kShapes>, adam<kPlain>, adam<kTuned>>(
        "_npu_adam_step",
        "Tensor(b!)[] means, Tensor(c!)[] squares, Tensor(d!)[] largest_squares, float step_size, float weight_decay, "
        "float shrink, float beta1, float beta2, float root_correction, float eps, bool nesterov") &&
    define_step<adadelta<kShapes>, adadelta<kPlain>, adadelta<kTuned>>(
        "_npu_adadelta_step",
        "Tensor(b!)[] squares, Tensor(c!)[] update_squares, float lr, float weight_decay, float rho, float eps") &&
    define_step<rms_prop<kShapes>, rms_prop<kPlain>, rms_prop<kTuned>>(
        "_npu_rmsprop_step",
        "Tensor(b!)[] squares, Tensor(c!)[] momenta, Tensor(d!)[] means, float lr, float weight_decay, float shrink, "
        "float alpha, float eps, float momentum, bool eps_in_root, bool lr_in_momentum");

}  // namespace
}  // namespace torch_npu::ops::this_file
