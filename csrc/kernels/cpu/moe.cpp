// Every kernel walks the tokens in order, so a token's row crosses the memory bus once however many slots it has.
#include "kernels/moe.h"

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

template <class T>
struct Term {
  const T* row;
  float weight;
};

// Lists the rows whose weighted sum is a token's result, and returns the end of the list.
template <class T>
Term<T>* list_terms(const CombineRows& task, int64_t token, Term<T>* terms) {
  const auto add = [&](const void* matrix, int64_t row, float weight) {
    *terms++ = {static_cast<const T*>(matrix) + row * task.columns, weight};
  };
  for (const void* skip : task.skips) {
    if (skip != nullptr) {
      add(skip, token, 1);
    }
  }
  for (int64_t slot = token * task.slots.k; slot < (token + 1) * task.slots.k; ++slot) {
    const float weight = task.weights == nullptr ? 1 : task.weights[slot];
    if (weight != 0 && task.slots.rows[slot] >= 0) {
      add(task.x, task.slots.rows[slot], weight);
    }
    if (weight != 0 && task.bias != nullptr) {
      add(task.bias, task.experts[slot], weight);
    }
  }
  return terms;
}

}  // namespace

template <>
void run<kIsa>(const SpreadRows& task) {
  const Slots slots = task.slots;
  // Loading and storing floats keeps any bits, and lets a large output be streamed.
  const int64_t n = task.row_bytes / int64_t{sizeof(float)};
  const bool as_floats =
      task.row_bytes % sizeof(float) == 0 && reinterpret_cast<uintptr_t>(task.x) % alignof(float) == 0;
  parallel_for(slots.tokens, slots.k * task.row_bytes / 2, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin * slots.k; slot < end * slots.k; ++slot) {
      const int64_t row = slots.rows[slot];
      if (row < 0) {
        continue;
      }
      const void* from = static_cast<const char*>(task.x) + slot / slots.k * task.row_bytes;
      if (as_floats) {
        const Output<float> out(task.out, task.out_rows * n);
        map(n, out + row * n, [](Vec v) { return v; }, static_cast<const float*>(from));
      } else {
        std::memcpy(static_cast<char*>(task.out) + row * task.row_bytes, from, task.row_bytes);
      }
    }
  });
}

template <>
void run<kIsa>(const CombineRows& task) {
  const Slots slots = task.slots;
  const int64_t n = task.columns;
  with_element_type(task.dtype, [&]<class T>(T) {
    const PerThread<Term<T>> lists(slots.tokens, 2 * slots.k + 2);
    parallel_for(slots.tokens, slots.k * n, [&](int64_t begin, int64_t end) {
      Term<T>* const first = lists.mine();
      for (int64_t token = begin; token < end; ++token) {
        const Term<T>* const last = list_terms(task, token, first);
        fill(n, Output<T>(task.out, slots.tokens * n) + token * n, [=](int64_t i, int64_t count) {
          Vec total{};
          for (const Term<T>* term = first; term != last; ++term) {
            total += term->weight * load(term->row + i, count);
          }
          return total;
        });
      }
    });
  });
}

template <>
void run<kIsa>(const CombineRowsBackward& task) {
  const Slots slots = task.slots;
  const int64_t n = task.columns;
  with_element_type(task.dtype, [&]<class T>(T) {
    parallel_for(slots.tokens, slots.k * n, [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin * slots.k; slot < end * slots.k; ++slot) {
        const int64_t row = slots.rows[slot];
        const T* dout = static_cast<const T*>(task.dout) + slot / slots.k * n;
        if (task.weights != nullptr) {
          const auto product = [](Vec a, Vec b) { return a * b; };
          task.dweights[slot] =
              row < 0 ? 0 : static_cast<float>(sum(n, product, dout, static_cast<const T*>(task.x) + row * n));
        }
        if (row >= 0) {
          const float weight = task.weights == nullptr ? 1 : task.weights[slot];
          map(n, Output<T>(task.dx, task.x_rows * n) + row * n, [=](Vec v) { return weight * v; }, dout);
        }
      }
    });
  });
}

}  // namespace torch_npu::kernels
