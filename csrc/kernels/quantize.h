#pragma once

#include "kernels/launch.h"

namespace torch_npu::kernels {

enum class QuantMode : uint8_t {
  kMultiply,    // y = x * scale + offset
  kDivide,      // y = x / scale + offset
  kSymmetric,   // with v = x * scale:  row_scale = max |v| / high,  y = v / row_scale
  kAsymmetric,  // row_scale = (max v - min v) / (high - low),  row_offset = high - max v / row_scale,
                // y = v / row_scale + row_offset
};

// As on the chip, so that a constant row has a finite offset.
constexpr double kLeastAsymmetricScale = 1e-12;

// Turns rows of floats into integers from `low` to `high`, which are int4 if that is 7.
struct Quantizer {
  QuantMode mode;
  float low;
  float high;
  const int64_t* groups;  // [rows]: which row of scale and offset each takes; null for the first
  const float* scale;     // [groups, columns], or null
  const float* offset;    // likewise
  int8_t* y;              // contiguous; null if nothing is wanted
  float* row_scale;       // [rows]
  float* row_offset;      // [rows]
};

// Inputs are contiguous, and every size is at least 1.
struct QuantizeShape {
  Dtype dtype;
  int64_t rows;
  int64_t columns;
};

struct Quantize {
  QuantizeShape shape;
  const void* x;
  Quantizer quantizer;
};

// y = (x + offset) * scale
struct Dequantize {
  QuantizeShape shape;
  bool int4;
  const int8_t* x;
  const float* scale;   // [columns]
  const float* offset;  // [columns], or null
  void* y;
};

// x = x1 + x2, and its RMS norm is quantised once or twice.
struct AddRmsNormQuantize {
  QuantizeShape shape;
  float epsilon;
  const void* x1;
  const void* x2;
  const float* gamma;
  const float* beta;  // or null
  void* x;
  Quantizer quantizers[2];
};

// gate * sigmoid(alpha * gate) * (linear + bias), with gate at most `limit` and linear within it either way.
struct GluParameters {
  bool interleaved;  // the gate is then the even columns
  bool gate_first;
  double limit;
  double alpha;
  double bias;
};

// x has twice the columns. If it is int32, it stands for (x + bias) * weight_scale * row_scale + offset.
struct SwigluQuantize {
  QuantizeShape shape;
  GluParameters glu;
  bool int32;
  const void* x;
  const int32_t* bias;        // [groups, 2 * columns], or null
  const float* weight_scale;  // likewise
  const float* offset;        // likewise
  const float* row_scale;     // [rows], or null
  Quantizer quantizer;
};

}  // namespace torch_npu::kernels
