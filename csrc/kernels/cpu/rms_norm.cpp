// A row is read from memory once, for its sum, and again from cache for the result.
#include "kernels/rms_norm.h"

#include "kernels/cpu/column_sums.h"
#include "kernels/formulas.h"

namespace torch_npu::kernels {
namespace {

// Calls body(T{}, G{}) with the element types of x and gamma.
template <class Body>
void with_element_types(const RmsNormShape& shape, const Body& body) {
  with_element_type(shape.dtype,
                    [&](auto element) { shape.float_gamma ? body(element, float{}) : body(element, element); });
}

// Converting halves leaves the memory bus idle for long enough to fetch the `next` rows. Floats do not.
template <class G, class T, class... Next>
NPU_INLINE void normalise_row(const RmsNorm& task, int64_t row, const T* x, const Next*... next) {
  const int64_t n = task.shape.columns;
  const double squares = sum(n, [](Vec v) { return v * v; }, x);
  const float rstd = inverse_rms(static_cast<float>(squares / n), task.epsilon);
  task.rstd[row] = rstd;
  const G* gamma = static_cast<const G*>(task.gamma);
  fill(n, Output<T>(task.y, task.shape.rows * n) + row * n, [=](int64_t i, int64_t count) {
    if constexpr (sizeof(T) == 2) {
      (__builtin_prefetch(next + i, 0, 2), ...);
    }
    return load(x + i, count) * rstd * load(gamma + i, count);
  });
}

}  // namespace

template <>
void run<kIsa>(const RmsNorm& task) {
  const int64_t n = task.shape.columns;
  with_element_types(task.shape, [&]<class T, class G>(T, G) {
    parallel_for(task.shape.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(task.x) + row * n;
        normalise_row<G>(task, row, x, row + 1 < end ? x + n : x);
      }
    });
  });
}

template <>
void run<kIsa>(const AddRmsNorm& task) {
  const RmsNorm& norm = task.norm;
  const int64_t n = norm.shape.columns;
  with_element_types(norm.shape, [&]<class T, class G>(T, G) {
    parallel_for(norm.shape.rows, 2 * n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x1 = static_cast<const T*>(norm.x) + row * n;
        const T* x2 = static_cast<const T*>(task.addend) + row * n;
        T* x = static_cast<T*>(task.sum) + row * n;
        map(n, Output<T>(x, 0), [](Vec a, Vec b) { return a + b; }, x1, x2);
        const int64_t ahead = row + 1 < end ? n : 0;
        normalise_row<G>(norm, row, x, x1 + ahead, x2 + ahead);
      }
    });
  });
}

// With g = dy * gamma and h = x * rstd:  dx = (g - h * mean(g * h)) * rstd,  dgamma = sum over rows of dy * h.
template <>
void run<kIsa>(const RmsNormBackward& task) {
  const int64_t n = task.shape.columns;
  with_element_types(task.shape, [&]<class T, class G>(T, G) {
    sum_over_rows(task.shape.rows, n, task.dgamma, [&](int64_t row, float* dgamma) {
      const G* gamma = static_cast<const G*>(task.gamma);
      const T* dy = static_cast<const T*>(task.dy) + row * n;
      const T* x = static_cast<const T*>(task.x) + row * n;
      const float rstd = task.rstd[row];
      const auto mean =
          static_cast<float>(sum(n, [](Vec a, Vec b, Vec c) { return a * b * c; }, dy, gamma, x) * rstd / n);
      fill(n, Output<T>(task.dx, task.shape.rows * n) + row * n, [=](int64_t i, int64_t count) {
        const Vec grad = load(dy + i, count);
        const Vec h = load(x + i, count) * rstd;
        store(dgamma + i, load(dgamma + i, count) + grad * h, count);
        return rms_input_gradient(grad * load(gamma + i, count), h, mean, rstd);
      });
    });
  });
}

}  // namespace torch_npu::kernels
