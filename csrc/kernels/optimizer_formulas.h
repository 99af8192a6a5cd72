// Each optimizer's update of a vector V of either side's floats, with its settings rounded to float once.
#pragma once

#include "kernels/formulas.h"
#include "kernels/optimizer_steps.h"

namespace torch_npu::kernels {
namespace {  // so that the linker cannot mix the copies of different instruction sets

template <class V>
struct OptimizerValues {
  V param;
  V grad;
  V first;
  V second;
  V third;
};

// A moving average that keeps the share `kept` of itself.
class Average {
 public:
  explicit Average(double kept) : kept_(static_cast<float>(kept)), gain_(static_cast<float>(1 - kept)) {}

  template <class V>
  NPU_SHARED V with(V mean, V value) const {
    return mean * kept_ + value * gain_;
  }

  template <class V>
  NPU_SHARED V with_square(V mean, V value) const {
    return mean * kept_ + value * gain_ * value;
  }

 private:
  float kept_;
  float gain_;
};

// Update(rule, any of the task's arrays) has apply(values, square root), for a gradient that has its weight decay.
template <class Rule>
struct Update;

template <>
struct Update<SgdRule> {
  Update(const SgdRule& r, const OptimizerArrays& arrays)
      : lr(static_cast<float>(r.lr)),
        momentum(static_cast<float>(r.momentum)),
        gain(static_cast<float>(1 - r.dampening)),
        has_momentum(arrays.first != nullptr),
        nesterov(r.nesterov),
        is_first_step(r.is_first_step) {}

  template <class V, class Root>
  NPU_SHARED void apply(OptimizerValues<V>& x, const Root& /*root*/) const {
    V direction = x.grad;
    if (has_momentum) {
      x.first = is_first_step ? x.grad : x.first * momentum + x.grad * gain;
      direction = nesterov ? x.grad + x.first * momentum : x.first;
    }
    x.param -= direction * lr;
  }

  float lr;
  float momentum;
  float gain;
  bool has_momentum;
  bool nesterov;
  bool is_first_step;
};

template <>
struct Update<AdamRule> {
  Update(const AdamRule& r, const OptimizerArrays& arrays)
      : first(r.beta1),
        second(r.beta2),
        step_size(static_cast<float>(r.step_size)),
        shrink(static_cast<float>(r.shrink)),
        correction(static_cast<float>(1 / r.root_correction)),
        eps(static_cast<float>(r.eps)),
        amsgrad(arrays.third != nullptr),
        nesterov(r.nesterov) {}

  template <class V, class Root>
  NPU_SHARED void apply(OptimizerValues<V>& x, const Root& root) const {
    x.first = first.with(x.first, x.grad);
    x.second = second.with_square(x.second, x.grad);
    x.third = amsgrad ? (x.third > x.second ? x.third : x.second) : x.second;
    const V mean = nesterov ? first.with(x.first, x.grad) : x.first;
    x.param = x.param * shrink - mean * step_size / (root(x.third) * correction + eps);
  }

  Average first;
  Average second;
  float step_size;
  float shrink;
  float correction;
  float eps;
  bool amsgrad;
  bool nesterov;
};

template <>
struct Update<AdadeltaRule> {
  Update(const AdadeltaRule& r, const OptimizerArrays& /*arrays*/)
      : average(r.rho), lr(static_cast<float>(r.lr)), eps(static_cast<float>(r.eps)) {}

  template <class V, class Root>
  NPU_SHARED void apply(OptimizerValues<V>& x, const Root& root) const {
    x.first = average.with_square(x.first, x.grad);
    const V delta = root(x.second + eps) / root(x.first + eps) * x.grad;
    x.second = average.with_square(x.second, delta);
    x.param -= delta * lr;
  }

  Average average;
  float lr;
  float eps;
};

template <>
struct Update<RmsPropRule> {
  Update(const RmsPropRule& r, const OptimizerArrays& arrays)
      : average(r.alpha),
        inner_lr(static_cast<float>(r.lr_in_momentum ? r.lr : 1)),
        outer_lr(static_cast<float>(r.lr_in_momentum ? 1 : r.lr)),
        shrink(static_cast<float>(r.shrink)),
        eps(static_cast<float>(r.eps)),
        momentum(static_cast<float>(r.momentum)),
        has_momentum(arrays.second != nullptr),
        centered(arrays.third != nullptr),
        eps_in_root(r.eps_in_root) {}

  template <class V, class Root>
  NPU_SHARED void apply(OptimizerValues<V>& x, const Root& root) const {
    V variance = x.first = average.with_square(x.first, x.grad);
    if (centered) {
      x.third = average.with(x.third, x.grad);
      variance -= x.third * x.third;
    }
    V direction = x.grad * inner_lr / (eps_in_root ? root(variance + eps) : root(variance) + eps);
    if (has_momentum) {
      direction = x.second = x.second * momentum + direction;
    }
    x.param = x.param * shrink - direction * outer_lr;
  }

  Average average;
  float inner_lr;
  float outer_lr;
  float shrink;
  float eps;
  float momentum;
  bool has_momentum;
  bool centered;
  bool eps_in_root;
};

template <class Rule>
class DecayedUpdate {
 public:
  explicit DecayedUpdate(const OptimizerStep<Rule>& task)
      : update_(task.rule, task.arrays[0]), weight_decay_(static_cast<float>(task.rule.weight_decay)) {}

  template <class V, class Root>
  NPU_SHARED void apply(OptimizerValues<V>& x, const Root& root) const {
    if (weight_decay_ != 0) {
      x.grad += x.param * weight_decay_;
    }
    update_.apply(x, root);
  }

 private:
  Update<Rule> update_;
  float weight_decay_;
};

}  // namespace
}  // namespace torch_npu::kernels
