#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

enum class Activation : uint8_t {
  kSilu,      // x * sigmoid(x)
  kFastGelu,  // x * sigmoid(1.702 x)
  kGelu,      // x * (1 + erf(x / sqrt(2))) / 2
  kGeluTanh,  // x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2
};

// out = f(x), or with dy, dy * f'(x). All are `count` contiguous elements. f is not kSilu.
struct Activate {
  Dtype dtype;
  Activation activation;
  int64_t count;
  const void* x;
  const void* dy;
  void* out;
};

// x and dx are contiguous [rows, 2, columns]: a gate and a value in either order. The others are [rows, columns].
// The activation is not kFastGelu.
struct GatedShape {
  Dtype dtype;
  Activation activation;
  bool gate_first;
  int64_t rows;
  int64_t columns;
};

// y = f(gate) * value
struct Gated {
  GatedShape shape;
  const void* x;
  void* y;
  void* activated;  // f(gate); null for kSilu, and optional otherwise
};

struct GatedBackward {
  GatedShape shape;
  const void* dy;
  const void* x;
  const void* activated;  // null for kSilu, whose kernel computes it again
  void* dx;
};

// y = g * sigmoid(alpha * g) * (v + bias), where g = min(gate, limit) and v is the value within [-limit, limit].
// x is contiguous [rows, 2, columns], or [rows, columns, 2] if interleaved, with the gate first.
struct ClippedSwiglu {
  Dtype dtype;
  bool interleaved;
  int64_t rows;
  int64_t columns;
  float alpha;
  float limit;
  float bias;
  const void* x;
  void* y;
};

}  // namespace torch_npu::kernels
