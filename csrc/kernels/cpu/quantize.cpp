// Each kernel makes a row of floats, which stays in the cache while it is measured and rounded.
#include "kernels/quantize.h"

#include "kernels/cpu/integers.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/skeleton.h"
#include "kernels/formulas.h"

namespace torch_npu::kernels {
namespace {

// The largest |value(i, count)|, or NaN if there is one: magnitudes are ordered as their bits, with NaN on top.
template <class Value>
NPU_INLINE float largest_magnitude(int64_t n, const Value& value) {
  Ints bits{};
  for_each_vector(n, [&](int64_t i, int64_t count) { bits = larger(bits, bit_cast<Ints>(abs(value(i, count)))); });
  int32_t top = 0;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    top = larger<int32_t>(top, bits[lane]);
  }
  return bit_cast<float>(top);
}

[[gnu::noinline, gnu::flatten]] void quantize_row(const Quantizer& quantizer, int64_t row, int64_t n, const float* x) {
  const float* scale = group_row(quantizer.scale, quantizer, row, n);
  const float* offset = group_row(quantizer.offset, quantizer, row, n);
  const float low = quantizer.low;
  const float high = quantizer.high;
  const auto scaled = [=](int64_t i, int64_t count) {
    return scale != nullptr ? load(x + i, count) * load(scale + i, count) : load(x + i, count);
  };
  const auto shift = [=](int64_t i, int64_t count) { return offset != nullptr ? load(offset + i, count) : Vec{}; };
  const auto write = [=, y = quantizer.y](const auto value) {
    const auto bytes = [=](int64_t i, int64_t count) { return round_to_bytes(value(i, count), low, high); };
    if (high == 7) {
      for_each_vector(n, [=](int64_t i, int64_t count) { store_int4(y + (row * n + i) / 2, bytes(i, count), count); });
    } else {
      for_each_vector(n, [=](int64_t i, int64_t count) { store_int8(y + row * n + i, bytes(i, count), count); });
    }
  };

  if (quantizer.mode == QuantMode::kSymmetric) {
    const float largest = largest_magnitude(n, scaled);
    quantizer.row_scale[row] = largest / high;
    write([=, factor = high / largest](int64_t i, int64_t count) { return scaled(i, count) * factor; });
  } else if (quantizer.mode == QuantMode::kAsymmetric) {
    const Vec first = splat(scaled(0, 1)[0]);
    Vec top = first;
    Vec bottom = first;
    const float largest = largest_magnitude(n, [&](int64_t i, int64_t count) {
      const Vec v = keep_first(scaled(i, count), count, first);
      top = larger(top, v);
      bottom = smaller(bottom, v);
      return v;
    });
    const float most = __builtin_isnan(largest) != 0 ? largest : largest_lane(top);
    const AsymmetricFit fit(quantizer, -largest_lane(-bottom), most);
    quantizer.row_scale[row] = fit.step;
    quantizer.row_offset[row] = fit.zero;
    write([=](int64_t i, int64_t count) { return scaled(i, count) / fit.step + fit.zero; });
  } else if (quantizer.mode == QuantMode::kDivide && scale != nullptr) {
    write([=](int64_t i, int64_t count) { return load(x + i, count) / load(scale + i, count) + shift(i, count); });
  } else {
    write([=](int64_t i, int64_t count) { return scaled(i, count) + shift(i, count); });
  }
}

// Calls body(T{}, row, floats) for each row, with room for `length` floats and for a vector more.
template <class Body>
void for_each_row(const QuantizeShape& shape, int64_t length, const Body& body) {
  const PerThread<float> buffers(shape.rows, length + kLanes);
  with_element_type(shape.dtype, [&](auto element) {
    parallel_for(shape.rows, length, [&](int64_t begin, int64_t end) {
      float* floats = buffers.mine();
      for (int64_t row = begin; row < end; ++row) {
        body(element, row, floats);
      }
    });
  });
}

template <class T>
NPU_INLINE void widen_row(const T* x, int64_t n, float* floats) {
  for_each_vector(n, [=](int64_t i, int64_t count) { store(floats + i, load(x + i, count)); });
}

[[gnu::noinline, gnu::flatten]] void dequantize_sums(const SwigluQuantize& task, int64_t row, float* floats) {
  const int64_t n = 2 * task.shape.columns;
  const int32_t* x = static_cast<const int32_t*>(task.x) + row * n;
  const int32_t* bias = group_row(task.bias, task.quantizer, row, n);
  const float* scale = group_row(task.weight_scale, task.quantizer, row, n);
  const float* offset = group_row(task.offset, task.quantizer, row, n);
  const float row_scale = task.row_scale != nullptr ? task.row_scale[row] : 1;
  for_each_vector(n, [=](int64_t i, int64_t count) {
    const Bits sums = load_bytes<Bits>(x + i, 4 * count);
    Vec v = to_floats(bit_cast<Ints>(bias != nullptr ? sums + load_bytes<Bits>(bias + i, 4 * count) : sums));
    v = (scale != nullptr ? v * load(scale + i, count) : v) * row_scale;
    store(floats + i, offset != nullptr ? v + load(offset + i, count) : v);
  });
}

[[gnu::noinline, gnu::flatten]] void gate_row(const GluParameters glu, int64_t n, const float* x, float* y) {
  // The limit comes first in each comparison, so that NaN goes through.
  const Vec limit = splat(static_cast<float>(glu.limit));
  const auto alpha = static_cast<float>(glu.alpha);
  const auto bias = static_cast<float>(glu.bias);
  const auto apply = [=](Vec gate, Vec linear) {
    gate = smaller(limit, gate);
    return gate * sigmoid(alpha * gate) * (larger(-limit, smaller(limit, linear)) + bias);
  };
  for_each_vector(n, [=](int64_t i, int64_t count) {
    if (glu.interleaved) {
      const Vec first = load(x + 2 * i, smaller(2 * count, kLanes));
      const Vec second = load(x + 2 * i + kLanes, larger<int64_t>(2 * count - kLanes, 0));
      store(y + i, apply(shuffle<Unzip<0>>(first, second), shuffle<Unzip<1>>(first, second)));
    } else {
      store(y + i, apply(load(x + (glu.gate_first ? 0 : n) + i, count), load(x + (glu.gate_first ? n : 0) + i, count)));
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Quantize& task) {
  const int64_t n = task.shape.columns;
  for_each_row(task.shape, n, [&]<class T>(T, int64_t row, float* floats) {
    widen_row(static_cast<const T*>(task.x) + row * n, n, floats);
    quantize_row(task.quantizer, row, n, floats);
  });
}

template <>
void run<kIsa>(const Dequantize& task) {
  const int64_t n = task.shape.columns;
  with_element_type(task.shape.dtype, [&]<class T>(T) {
    parallel_for(task.shape.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        // Not `fill`, which may start a vector in the middle of a byte.
        for_each_vector(n, [=, y = static_cast<T*>(task.y) + row * n](int64_t i, int64_t count) {
          const Vec v = task.int4 ? load_integers<true>(task.x, row * n + i, count)
                                  : load_integers<false>(task.x, row * n + i, count);
          store(y + i, (task.offset != nullptr ? v + load(task.offset + i, count) : v) * load(task.scale + i, count),
                count);
        });
      }
    });
  });
}

template <>
void run<kIsa>(const AddRmsNormQuantize& task) {
  const int64_t n = task.shape.columns;
  for_each_row(task.shape, n, [&]<class T>(T, int64_t row, float* floats) {
    const T* x1 = static_cast<const T*>(task.x1) + row * n;
    const T* x2 = static_cast<const T*>(task.x2) + row * n;
    for_each_vector(n, [=, x = static_cast<T*>(task.x) + row * n](int64_t i, int64_t count) {
      const Vec v = load(x1 + i, count) + load(x2 + i, count);
      store(floats + i, v);
      store(x + i, v, count);
    });
    const double squares = sum(n, [](Vec v) { return v * v; }, floats);
    const float rstd = inverse_rms(static_cast<float>(squares / n), task.epsilon);
    for_each_vector(n, [=, gamma = task.gamma, beta = task.beta](int64_t i, int64_t count) {
      const Vec v = load(floats + i) * rstd * load(gamma + i, count);
      store(floats + i, beta != nullptr ? v + load(beta + i, count) : v);
    });
    for (const Quantizer& quantizer : task.quantizers) {
      if (quantizer.y != nullptr) {
        quantize_row(quantizer, row, n, floats);
      }
    }
  });
}

template <>
void run<kIsa>(const SwigluQuantize& task) {
  const int64_t n = task.shape.columns;
  for_each_row(task.shape, 3 * n, [&]<class T>(T, int64_t row, float* floats) {
    task.int32 ? dequantize_sums(task, row, floats)
               : widen_row(static_cast<const T*>(task.x) + row * 2 * n, 2 * n, floats);
    gate_row(task.glu, n, floats, floats + 2 * n);
    quantize_row(task.quantizer, row, n, floats + 2 * n);
  });
}

}  // namespace torch_npu::kernels
