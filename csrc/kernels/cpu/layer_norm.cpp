// Rows are read from memory once. The later passes find them in cache, and add them again.
#include "kernels/layer_norm.h"

#include "kernels/cpu/column_sums.h"
#include "kernels/cpu/outputs.h"

namespace torch_npu::kernels {

template <>
void run<kIsa>(const AddLayerNorm& task) {
  const AddLayerNormInputs& in = task.inputs;
  const int64_t n = in.columns;
  with_element_type(in.dtype, [&]<class T>(T) {
    const Output<T> y(task.y, in.rows * n);
    const Output<T> sums(task.sum, in.rows * n);
    parallel_for(in.rows, 2 * n, [&](int64_t begin, int64_t end) {
      const float* gamma = in.gamma;
      const float* beta = task.beta;
      for (int64_t row = begin; row < end; ++row) {
        const T* x1 = static_cast<const T*>(in.x1) + row * n;
        const T* x2 = static_cast<const T*>(in.x2) + row * n;
        const auto mean = static_cast<float>(sum(n, [](Vec a, Vec b) { return a + b; }, x1, x2) / n);
        const double squares = sum(n, [=](Vec a, Vec b) { return (a + b - mean) * (a + b - mean); }, x1, x2);
        const float rstd = 1 / __builtin_sqrtf(static_cast<float>(squares / n) + task.epsilon);
        task.mean[row] = mean;
        task.rstd[row] = rstd;
        fill_each(n, {y + row * n, sums + row * n}, [=](int64_t i, int64_t count) {
          const Vec x = load(x1 + i, count) + load(x2 + i, count);
          return Vecs<2>{{(x - mean) * rstd * load(gamma + i, count) + load(beta + i, count), x}};
        });
      }
    });
  });
}

// With g = dy * gamma and h = (x - mean) * rstd:  dx = (g - mean(g) - h * mean(g * h)) * rstd + dsum.
template <>
void run<kIsa>(const AddLayerNormBackward& task) {
  const AddLayerNormInputs& in = task.inputs;
  const int64_t n = in.columns;
  with_element_type(in.dtype, [&]<class T>(T) {
    const Output<T> dx1(task.dx1, in.rows * n);
    const Output<T> dx2(task.dx2, in.rows * n);
    sum_over_rows(in.rows, 2 * n, task.dparameters, [&](int64_t row, float* dgamma) {
      const auto row_of = [&](const void* matrix) { return static_cast<const T*>(matrix) + row * n; };
      const T* x1 = row_of(in.x1);
      const T* x2 = row_of(in.x2);
      const T* dy = row_of(task.dy);
      const T* dsum = task.dsum != nullptr ? row_of(task.dsum) : nullptr;
      const float* gamma = in.gamma;
      float* dbeta = dgamma + n;
      const float mean = task.mean[row];
      const float rstd = task.rstd[row];
      const auto centred_product = [=](Vec grad, Vec weight, Vec a, Vec b) { return grad * weight * (a + b - mean); };
      const auto mean_g = static_cast<float>(sum(n, [](Vec a, Vec b) { return a * b; }, dy, gamma) / n);
      const auto mean_gh = static_cast<float>(sum(n, centred_product, dy, gamma, x1, x2) * rstd / n);
      fill_each(n, {dx1 + row * n, dx2 + row * n}, [=](int64_t i, int64_t count) {
        const Vec grad = load(dy + i, count);
        const Vec h = (load(x1 + i, count) + load(x2 + i, count) - mean) * rstd;
        store(dgamma + i, load(dgamma + i, count) + grad * h, count);
        store(dbeta + i, load(dbeta + i, count) + grad, count);
        const Vec residual = dsum != nullptr ? load(dsum + i, count) : Vec{};
        const Vec dx = (grad * load(gamma + i, count) - mean_g - h * mean_gh) * rstd + residual;
        return Vecs<2>{{dx, dx}};
      });
    });
  });
}

}  // namespace torch_npu::kernels
