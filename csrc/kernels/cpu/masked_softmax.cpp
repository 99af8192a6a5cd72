// A row comes from memory once, and its later passes stay in the cache.
#include "kernels/masked_softmax.h"

#include "kernels/cpu/integers.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {

template <>
void run<kIsa>(const MaskedSoftmax& task) {
  const MaskedRows shape = task.shape;
  const int64_t n = shape.columns;
  const PerThread<float> workspace(shape.rows, n + kLanes);
  with_element_type(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.rows, n, [&](int64_t begin, int64_t end) {
      float* scores = workspace.mine();  // padded to whole vectors with -inf
      const float scale = shape.scale;
      const Vec lowest = splat(-kFloatInfinity);
      for (int64_t row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(task.x) + row * n;
        const int8_t* mask = shape.mask + shape.mask_rows[row] * n;
        Vec peaks = lowest;  // NaN is passed over, and shows in the sum instead
        for_each_vector(n, [&](int64_t i, int64_t count) {
          const Vec score = load_int8(mask + i, count) == 0 ? load(x + i, count) * scale : splat(kMaskedScore);
          const Vec padded = keep_first(score, count, lowest);
          store(scores + i, padded);
          peaks = larger(padded, peaks);
        });
        const float peak = largest_lane(peaks);
        for_each_vector(n, [=](int64_t i, int64_t /*count*/) {
          prefetch_ahead(x + i, n * int64_t{sizeof(T)});
          store(scores + i, exp_saturating(load(scores + i) - peak));
        });
        const auto inverse = static_cast<float>(1 / sum(n, [](Vec v) { return v; }, scores));
        map(n, Output<T>(task.y, shape.rows * n) + row * n, [=](Vec v) { return v * inverse; }, scores);
      }
    });
  });
}

template <>
void run<kIsa>(const MaskedSoftmaxBackward& task) {
  const MaskedRows shape = task.shape;
  const int64_t n = shape.columns;
  with_element_type(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.rows, n, [&](int64_t begin, int64_t end) {
      const float scale = shape.scale;
      for (int64_t row = begin; row < end; ++row) {
        const T* dy = static_cast<const T*>(task.dy) + row * n;
        const T* y = static_cast<const T*>(task.y) + row * n;
        const int8_t* mask = shape.mask + shape.mask_rows[row] * n;
        const auto mean = static_cast<float>(sum(n, [](Vec a, Vec b) { return a * b; }, dy, y));
        fill(n, Output<T>(task.dx, shape.rows * n) + row * n, [=](int64_t i, int64_t count) {
          return load_int8(mask + i, count) == 0 ? (load(dy + i, count) - mean) * load(y + i, count) * scale : Vec{};
        });
      }
    });
  });
}

}  // namespace torch_npu::kernels
