// Arithmetic that the CPU and the CUDA kernels share, so that the tests of one cover the other. V is either side's
// vector of floats.
#pragma once

#include <cmath>

#include "kernels/activation.h"
#include "kernels/quantize.h"

// Always inlined, so that the linker cannot mix the copies of different instruction sets.
#ifdef __CUDACC__
#define NPU_SHARED __host__ __device__ __forceinline__
#else
#define NPU_SHARED [[gnu::always_inline]] inline
#endif

namespace torch_npu::kernels {

NPU_SHARED float inverse_rms(float mean_square, float epsilon) { return 1 / sqrtf(mean_square + epsilon); }

// With g = dy * gamma and h = x * rstd, `mean` is that of g * h over the row.
template <class V>
NPU_SHARED V rms_input_gradient(V g, V h, float mean, float rstd) {
  return (g - h * mean) * rstd;
}

template <class V>
struct Pair {
  V first;
  V second;
};

// See rotary.h.
template <class V>
NPU_SHARED Pair<V> turn_pair(Pair<V> x, Pair<V> cos, Pair<V> sin, bool transposed) {
  if (transposed) {
    return {x.first * cos.first + x.second * sin.second, x.second * cos.second - x.first * sin.first};
  }
  return {x.first * cos.first - x.second * sin.first, x.second * cos.second + x.first * sin.second};
}

// An activation is x * w(x), for a weight w that rises from 0 to 1.
template <class V>
struct Weight {
  NPU_SHARED V activation_slope(V x) const { return value + x * slope; }

  V value;
  V slope;
};

// All but kGelu have w = sigmoid(x * (linear + cubic * x^2)), since (1 + tanh(t)) / 2 = sigmoid(2t). Only kGeluTanh has
// a cubic term.
NPU_SHARED constexpr float logistic_linear(Activation f) {
  return f == Activation::kSilu ? 1.0F : f == Activation::kFastGelu ? 1.702F : 1.59576912F;
}

constexpr float kGeluCubic = 0.0713548163F;

// Where a column of a gated unit lies: in x, and in the tensors of half its size.
struct GatedOffsets {
  NPU_SHARED GatedOffsets(const GatedShape& shape, int64_t row, int64_t column)
      : half(row * shape.columns + column),
        gate(half + (row + (shape.gate_first ? 0 : 1)) * shape.columns),
        value(half + (row + (shape.gate_first ? 1 : 0)) * shape.columns) {}

  int64_t half;
  int64_t gate;
  int64_t value;
};

// The n parameters of a row's group, or null for a null table.
template <class T>
NPU_SHARED const T* group_row(const T* table, const Quantizer& quantizer, int64_t row, int64_t n) {
  return table != nullptr && quantizer.groups != nullptr ? table + quantizer.groups[row] * n : table;
}

// v / step + zero takes a row's extremes to the quantizer's. NaN goes through.
struct AsymmetricFit {
  NPU_SHARED AsymmetricFit(const Quantizer& quantizer, float least, float most) {
    constexpr auto kLeast = static_cast<float>(kLeastAsymmetricScale);
    const float exact = (most - least) / (quantizer.high - quantizer.low);
    step = kLeast > exact ? kLeast : exact;
    zero = quantizer.high - most / step;
  }

  float step;
  float zero;
};

// The input that an upsampled output copies. The precisions are those of PyTorch's nearest_exact_idx, and decide the
// ties. No axis is longer than 2^30.
NPU_SHARED int32_t nearest_exact_source(int32_t output, float step, int32_t last_input) {
  const auto position = static_cast<float>((output + 0.5) * step);
  const auto source = static_cast<int32_t>(position < 0x1p30F ? position : 0x1p30F);
  return source < last_input ? source : last_input;
}

}  // namespace torch_npu::kernels
