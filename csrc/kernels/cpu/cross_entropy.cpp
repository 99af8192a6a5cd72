// A row comes from memory once. The passes for its maximum, its sum and its result find it in the cache.
#include "kernels/cross_entropy.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// NaN is passed over, and shows in the sum instead.
template <class T>
NPU_INLINE float row_maximum(int64_t n, const T* x) {
  const Vec lowest = splat(-kFloatInfinity);
  Vec partial[4] = {lowest, lowest, lowest, lowest};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    for (int64_t k = 0; k < 4; ++k) {
      partial[k] = larger(load(x + i + k * kLanes), partial[k]);
    }
  }
  for_each_vector(n - i, [&](int64_t j, int64_t count) {
    partial[0] = larger(keep_first(load(x + i + j, count), count, lowest), partial[0]);
  });
  return largest_lane(larger(larger(partial[0], partial[1]), larger(partial[2], partial[3])));
}

}  // namespace

template <>
void run<kIsa>(const CrossEntropy& task) {
  const int64_t n = task.shape.classes;
  with_element_type(task.shape.dtype, [&]<class T>(T) {
    parallel_for(task.shape.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* x = static_cast<const T*>(task.logits) + row * n;
        const float peak = row_maximum(n, x);
        // The exponentials leave the memory bus idle, so the next row is fetched meanwhile.
        int64_t ahead = n * int64_t{sizeof(T)};
        const auto exponential = [&](Vec v) {
          prefetch_ahead(x, std::exchange(ahead, ahead + int64_t{sizeof(Packed<T>)}));
          return exp_saturating(v - peak);
        };
        const auto log_sum = static_cast<float>(__builtin_log(sum(n, exponential, x)));
        // Two subtractions, because the sum of the two terms would lose the low bits of the likeliest classes.
        const auto log_prob = [=](Vec v) { return v - peak - log_sum; };
        map(n, Output<T>(task.log_prob, task.shape.rows * n) + row * n, log_prob, x);
        task.at_target[row] = log_prob(load(x + task.shape.target[row], 1))[0];
        if (const float* weight = task.shape.smooth_weight; weight != nullptr) {
          task.weighted[row] = static_cast<float>(sum(n, [=](Vec v, Vec w) { return log_prob(v) * w; }, x, weight));
        }
      }
    });
  });
}

template <>
void run<kIsa>(const CrossEntropyBackward& task) {
  const int64_t n = task.shape.classes;
  with_element_type(task.shape.dtype, [&]<class T>(T) {
    parallel_for(task.shape.rows, n, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const Output<T> dx = Output<T>(task.dx, task.shape.rows * n) + row * n;
        if (!task.counted[row]) {
          map(n, dx, [] { return Vec{}; });
          continue;
        }
        const T* log_prob = static_cast<const T*>(task.log_prob) + row * n;
        const float* weight = task.shape.smooth_weight;
        const float total = task.total[row];
        const float on_each = task.on_each[row];
        const auto off_target = [=](int64_t i, int64_t count) {
          prefetch_ahead(log_prob + i);
          const Vec expected = exp_saturating(load(log_prob + i, count)) * total;
          return weight == nullptr ? expected : expected - load(weight + i, count) * on_each;
        };
        const int64_t target = task.shape.target[row];
        fill(n, dx, off_target);
        // One thread's stores to an address keep their order, streamed or not.
        store(dx.data + target, off_target(target, 1) - task.on_target[row], 1);
      }
    });
  });
}

}  // namespace torch_npu::kernels
