#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

//   m = m * beta1 + grad * gain1,  v = v * beta2 + grad^2 * gain2
//   var = var * decay - step * m / (sqrt(max(v, v_floor)) * correction + epsilon)
template <class Real>
struct AdamWFactors {
  Real beta1;
  Real gain1;
  Real beta2;
  Real gain2;
  Real decay;
  Real step;
  Real correction;
  Real epsilon;
};

// All arrays have `count` elements. var and grad are of `dtype`, and the others of `dtype` or float.
struct AdamW {
  Dtype dtype;
  bool float_moments;
  int64_t count;
  AdamWFactors<float> factors;
  const void* grad;
  const void* v_floor;  // may be null
  void* var;
  void* m;
  void* v;
};

}  // namespace torch_npu::kernels
