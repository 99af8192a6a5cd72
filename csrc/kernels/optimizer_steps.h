// One step of an optimizer on float parameters. ops/optim/optimizer_steps.cpp has the formulas.
#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// All arrays have `count` elements. A state that the settings do not need is null.
struct OptimizerArrays {
  int64_t count;
  float* param;
  const float* grad;
  float* first;
  float* second;
  float* third;
};

// first: the momentum
struct SgdRule {
  double lr;
  double weight_decay;
  double momentum;
  double dampening;
  bool nesterov;
  bool is_first_step;
};

// first, second: the moments. third: the largest second moment so far
struct AdamRule {
  double step_size;
  double weight_decay;
  double shrink;
  double beta1;
  double beta2;
  double root_correction;
  double eps;
  bool nesterov;
};

// first: the mean square of the gradients. second: that of the updates
struct AdadeltaRule {
  double lr;
  double weight_decay;
  double rho;
  double eps;
};

// first: the mean square of the gradients. second: the momentum. third: the mean gradient
struct RmsPropRule {
  double lr;
  double weight_decay;
  double shrink;
  double alpha;
  double eps;
  double momentum;
  bool eps_in_root;
  bool lr_in_momentum;
};

template <class Rule>
struct OptimizerStep {
  Rule rule;
  const OptimizerArrays* arrays;  // on the host, one for each parameter. All have the same states
  int64_t count;                  // at least 1
};

}  // namespace torch_npu::kernels
