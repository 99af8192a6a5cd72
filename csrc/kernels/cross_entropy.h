#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

// Logits, log-probabilities and their gradient are contiguous [rows, classes] of `dtype`.
struct CrossEntropyShape {
  Dtype dtype;
  int64_t rows;
  int64_t classes;
  const int64_t* target;       // [rows], each in [0, classes)
  const float* smooth_weight;  // [classes]; null without label smoothing
};

// The last two results are taken before log_prob is rounded.
struct CrossEntropy {
  CrossEntropyShape shape;
  const void* logits;
  void* log_prob;
  float* at_target;  // [rows]
  float* weighted;   // [rows]: log_prob . smooth_weight, if that is given
};

// dx = exp(log_prob) * total - one_hot(target) * on_target - smooth_weight * on_each, or zero for an ignored row.
struct CrossEntropyBackward {
  CrossEntropyShape shape;
  const void* log_prob;
  const bool* counted;  // [rows], as are the three factors
  const float* total;
  const float* on_target;
  const float* on_each;
  void* dx;
};

}  // namespace torch_npu::kernels
