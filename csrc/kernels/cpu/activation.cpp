// Each activation is x * w(x), for a weight w that rises from 0 to 1. Its slope is w + x * w'.
#include "kernels/activation.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/outputs.h"
#include "kernels/formulas.h"

namespace torch_npu::kernels {
namespace {

// exp(-u) = above / below, for u in [-89, 88], whose ends give infinity and zero. A sigmoid divides anyway, so the
// quotient is free, and Pade's (3, 3) form has half the depth of a polynomial. It is depth that limits these loops.
struct Decay {
  NPU_INLINE explicit Decay(Vec u) {
    constexpr float kRounder = 0x1.8p23F + 127;  // as in shifted_exp
    const Vec shifted = kRounder - u * 1.44269504F;
    const Vec n = shifted - kRounder;
    // exp(-u) = 2^n * exp(-r). A one-part ln 2 is off by n / 60 units in the last place, but only if the product is not
    // rounded, so fusing it is not left to the optimiser.
#ifdef __AVX512F__
    const Vec r = _mm512_fmadd_ps(n, splat(0.693147181F), u);
#elif defined(__AVX2__)
    const Vec r = _mm256_fmadd_ps(n, splat(0.693147181F), u);
#else
    const Vec r = u + n * kLn2High + n * kLn2Low;
#endif
    const Vec square = r * r;
    const Vec even = square * (1.0F / 10) + 1.0F;
    const Vec odd = square * (1.0F / 120) + 0.5F;
    above = (even - r * odd) * bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
    below = even + r * odd;
  }

  Vec above;
  Vec below;
};

// x * sigmoid(u)
NPU_INLINE Vec times_sigmoid(Vec x, Vec u) {
  const Decay e(at_most(at_least(u, -89.0F), 88.0F));
  return x * e.below / (e.below + e.above);
}

// w = sigmoid(u), for u = x * (kLinear + kCubic * x^2).
template <Activation kActivation>
struct Logistic {
  static constexpr float kLinear = logistic_linear(kActivation);
  static constexpr float kCubic = kActivation == Activation::kGeluTanh ? kGeluCubic : 0.0F;

  NPU_INLINE static Vec factor(Vec x, float cubic) { return kCubic == 0 ? splat(kLinear) : x * x * cubic + kLinear; }
  NPU_INLINE static Vec apply(Vec x) { return times_sigmoid(x, x * factor(x, kCubic)); }

  // Through e = exp(-|u|), so that 1 - w does not cancel.
  NPU_INLINE static Weight<Vec> weight(Vec x) {
    const Decay e(at_most(abs(x * factor(x, kCubic)), 88.0F));
    const Vec inverse = 1.0F / (e.below + e.above);
    const Vec upper = e.below * inverse;
    const Vec lower = e.above * inverse;
    return {x < 0.0F ? lower : upper, lower * upper * factor(x, 3 * kCubic)};
  }
};

// w is the normal distribution function.
struct Normal {
  NPU_INLINE static Vec apply(Vec x) { return x * weight(x).value; }

  NPU_INLINE static Weight<Vec> weight(Vec x) {
    const Vec bell = exp_saturating(-0.5F * x * x);
    const Vec tail = 0.5F * bell * scaled_erfc(abs(x) * 0.707106781F);
    return {x < 0.0F ? tail : 1.0F - tail, bell * 0.398942280F};
  }
};

// Calls body(T{}, F{}) with the element type and the activation, which is a GELU or kOther.
template <Activation kOther, class Body>
void with_activation(Dtype dtype, Activation activation, const Body& body) {
  with_element_type(dtype, [&](auto element) {
    if (activation == Activation::kGelu) {
      body(element, Normal{});
    } else if (activation == Activation::kGeluTanh) {
      body(element, Logistic<Activation::kGeluTanh>{});
    } else {
      body(element, Logistic<kOther>{});
    }
  });
}

template <class F>
constexpr bool kIsSilu = false;
template <>
constexpr bool kIsSilu<Logistic<Activation::kSilu>> = true;

// Calls body(row, first column, count). Long rows are cut, since a split along an outer dimension leaves few.
template <class Body>
void for_each_piece(int64_t rows, int64_t columns, const Body& body) {
  constexpr int64_t kPiece = 16384;
  // An exponential takes several times as long as moving an element.
  constexpr int64_t kCost = 4;
  const int64_t pieces = divide_up(columns, kPiece);
  parallel_for(rows * pieces, kCost * smaller(columns, kPiece), [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t first = piece % pieces * kPiece;
      body(piece / pieces, first, smaller(columns - first, kPiece));
    }
  });
}

// fill_each in two stages, with a block of floats between them. Rounding at the end of a sigmoid's long chain would
// leave too few vectors in flight, and several outputs would be streamed half a cache line at a time.
template <size_t kCount, class T, class Value>
NPU_INLINE void fill_staged(int64_t n, const Output<T> (&outs)[kCount], const Value value) {
  constexpr int64_t kBlock = 256;
  alignas(64) float block[kCount][kBlock];
  for (int64_t first = 0; first < n; first += kBlock) {
    const int64_t length = smaller(n - first, kBlock);
    for_each_vector(length, [&](int64_t i, int64_t count) {
      const Vecs<kCount> values = value(first + i, count);
      for (size_t k = 0; k < kCount; ++k) {
        store(block[k] + i, values.of[k]);
      }
    });
    for (size_t k = 0; k < kCount; ++k) {
      fill_each(length, {outs[k] + first}, [&](int64_t i, int64_t /*count*/) { return Vecs<1>{{load(block[k] + i)}}; });
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const Activate& task) {
  with_activation<Activation::kFastGelu>(task.dtype, task.activation, [&]<class T, class F>(T, F) {
    const T* x = static_cast<const T*>(task.x);
    T* out = static_cast<T*>(task.out);
    if (task.dy == nullptr) {
      return parallel_map(task.count, out, [](Vec v) { return F::apply(v); }, x);
    }
    const auto backward = [](Vec dy, Vec v) {
      const Weight<Vec> w = F::weight(v);
      return dy * w.activation_slope(v);
    };
    parallel_map(task.count, out, backward, static_cast<const T*>(task.dy), x);
  });
}

template <>
void run<kIsa>(const Gated& task) {
  const GatedShape& shape = task.shape;
  const int64_t total = shape.rows * shape.columns;
  with_activation<Activation::kSilu>(shape.dtype, shape.activation, [&]<class T, class F>(T, F) {
    for_each_piece(shape.rows, shape.columns, [&](int64_t row, int64_t first, int64_t n) {
      const GatedOffsets at(shape, row, first);
      const T* gate = static_cast<const T*>(task.x) + at.gate;
      const T* value = static_cast<const T*>(task.x) + at.value;
      const Output<T> y = Output<T>(task.y, total) + at.half;
      if (kIsSilu<F> || task.activated == nullptr) {
        return fill_staged(n, {y}, [=](int64_t i, int64_t count) {
          return Vecs<1>{{F::apply(load(gate + i, count)) * load(value + i, count)}};
        });
      }
      fill_staged(n, {y, Output<T>(task.activated, total) + at.half}, [=](int64_t i, int64_t count) {
        const Vec activated = F::apply(load(gate + i, count));
        return Vecs<2>{{activated * load(value + i, count), activated}};
      });
    });
  });
}

template <>
void run<kIsa>(const GatedBackward& task) {
  const GatedShape& shape = task.shape;
  with_activation<Activation::kSilu>(shape.dtype, shape.activation, [&]<class T, class F>(T, F) {
    const Output<T> dx(task.dx, 2 * shape.rows * shape.columns);
    for_each_piece(shape.rows, shape.columns, [&](int64_t row, int64_t first, int64_t n) {
      const GatedOffsets at(shape, row, first);
      const T* gate = static_cast<const T*>(task.x) + at.gate;
      const T* value = static_cast<const T*>(task.x) + at.value;
      const T* dy = static_cast<const T*>(task.dy) + at.half;
      const T* saved = kIsSilu<F> ? nullptr : static_cast<const T*>(task.activated) + at.half;
      fill_staged(n, {dx + at.gate, dx + at.value}, [=](int64_t i, int64_t count) {
        const Vec g = load(gate + i, count);
        const Vec grad = load(dy + i, count);
        const Weight<Vec> w = F::weight(g);
        const Vec activated = kIsSilu<F> ? g * w.value : load(saved + i, count);
        return Vecs<2>{{grad * load(value + i, count) * w.activation_slope(g), grad * activated}};
      });
    });
  });
}

template <>
void run<kIsa>(const ClippedSwiglu& task) {
  const auto f = [alpha = task.alpha, limit = task.limit, bias = task.bias](Vec gate, Vec value) {
    const Vec g = at_most(gate, limit);
    return times_sigmoid(g, alpha * g) * (at_most(at_least(value, -limit), limit) + bias);
  };
  const int64_t columns = task.columns;
  with_element_type(task.dtype, [&]<class T>(T) {
    for_each_piece(task.rows, columns, [&](int64_t row, int64_t first, int64_t n) {
      const T* x = static_cast<const T*>(task.x) + 2 * row * columns;
      const Output<T> y = Output<T>(task.y, task.rows * columns) + (row * columns + first);
      if (!task.interleaved) {
        return map(n, y, f, x + first, x + columns + first);
      }
      fill(n, y, [=](int64_t i, int64_t count) {
        const Vecs<2> pair = load_unzipped(x + 2 * (first + i), count);
        return f(pair.of[0], pair.of[1]);
      });
    });
  });
}

}  // namespace torch_npu::kernels
