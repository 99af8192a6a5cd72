// An insertion sort that forgets all but the first k. Most columns lose to the last of those, and cost one comparison.
#include "kernels/best_columns.h"

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

NPU_INLINE bool beats(float a, float b) { return !(a <= b) && !__builtin_isnan(b); }

void select_row(const float* scores, int64_t columns, int64_t k, int64_t* best) {
  const auto insert = [&](int64_t column, int64_t place) {
    for (; place > 0 && beats(scores[column], scores[best[place - 1]]); --place) {
      best[place] = best[place - 1];
    }
    best[place] = column;
  };
  for (int64_t column = 0; column < k; ++column) {
    insert(column, column);
  }
  for (int64_t column = k; column < columns; ++column) {
    if (beats(scores[column], scores[best[k - 1]])) {
      insert(column, k - 1);
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const BestColumns& task) {
  // A scalar comparison costs about as much as streaming a vector.
  parallel_for(task.rows, task.columns * kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      select_row(task.scores + row * task.columns, task.columns, task.k, task.out + row * task.k);
    }
  });
}

}  // namespace torch_npu::kernels
