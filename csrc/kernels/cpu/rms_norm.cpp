// A row is read from memory once, for its sum, and again from cache for the result.
#include "kernels/rms_norm.h"

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// Calls body(T{}, G{}) with the element types of x and gamma.
template <class Body>
void with_element_types(const RmsNormShape& shape, const Body& body) {
  with_element_type(shape.dtype,
                    [&](auto element) { shape.float_gamma ? body(element, float{}) : body(element, element); });
}

}  // namespace

template <>
void run<kIsa>(const RmsNorm& task) {
  const int64_t n = task.shape.columns;
  with_element_types(task.shape, [&]<class T, class G>(T, G) {
    parallel_for(task.shape.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(task.x) + row * n;
        const double squares = sum(n, [](Vec v) { return v * v; }, x);
        const float rstd = 1 / __builtin_sqrtf(static_cast<float>(squares / n) + task.epsilon);
        task.rstd[row] = rstd;
        const G* gamma = static_cast<const G*>(task.gamma);
        const T* next = row + 1 < end ? x + n : x;
        fill(n, Output<T>(task.y, task.shape.rows * n) + row * n, [=](int64_t i, int64_t count) {
          // Converting halves leaves the memory bus idle for long enough to fetch the next row. Floats do not.
          if constexpr (sizeof(T) == 2) {
            __builtin_prefetch(next + i, 0, 2);
          }
          return load(x + i, count) * rstd * load(gamma + i, count);
        });
      }
    });
  });
}

// With g = dy * gamma and h = x * rstd:  dx = (g - h * mean(g * h)) * rstd,  dgamma = sum over rows of dy * h.
template <>
void run<kIsa>(const RmsNormBackward& task) {
  const int64_t n = task.shape.columns;
  const RowBlocks blocks(task.shape.rows);
  const Scratch partials(blocks.count, n * int64_t{sizeof(float)});
  with_element_types(task.shape, [&]<class T, class G>(T, G) {
    const G* gamma = static_cast<const G*>(task.gamma);
    parallel_for(blocks.count, blocks.first_row(1) * n, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        auto* dgamma = static_cast<float*>(partials.row(block));
        std::memset(dgamma, 0, n * sizeof(float));
        for (int64_t row = blocks.first_row(block), last = blocks.first_row(block + 1); row < last; ++row) {
          const T* dy = static_cast<const T*>(task.dy) + row * n;
          const T* x = static_cast<const T*>(task.x) + row * n;
          const float rstd = task.rstd[row];
          const auto mean =
              static_cast<float>(sum(n, [](Vec a, Vec b, Vec c) { return a * b * c; }, dy, gamma, x) * rstd / n);
          fill(n, Output<T>(task.dx, task.shape.rows * n) + row * n, [=](int64_t i, int64_t count) {
            const Vec grad = load(dy + i, count);
            const Vec h = load(x + i, count) * rstd;
            store(dgamma + i, load(dgamma + i, count) + grad * h, count);
            return (grad * load(gamma + i, count) - h * mean) * rstd;
          });
        }
      }
    });
  });
  parallel_for(n, blocks.count, [&](int64_t begin, int64_t end) {
    float* total = task.dgamma + begin;
    std::memset(total, 0, (end - begin) * sizeof(float));
    for (int64_t block = 0; block < blocks.count; ++block) {
      const float* partial = static_cast<const float*>(partials.row(block)) + begin;
      map(end - begin, Output<float>(total, end - begin), [](Vec a, Vec b) { return a + b; }, total, partial);
    }
  });
}

}  // namespace torch_npu::kernels
