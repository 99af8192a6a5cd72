#include "kernels/cuda/skeleton.cuh"
#include "kernels/moe.h"

namespace torch_npu::kernels::cuda {
namespace {

// A token's row is read once, however many slots it has.
template <class Word>
__global__ void spread_rows(int64_t count, const SpreadRows task, const Divisor words) {
  for_each_item(count, [&](int64_t item) {
    const Word word = static_cast<const Word*>(task.x)[item];
    const int64_t column = words.take_from(item);
    const int64_t* rows = task.slots.rows + item * task.slots.k;
    for (int64_t j = 0; j < task.slots.k; ++j) {
      if (const int64_t row = rows[j]; row >= 0 && row < task.out_rows) {
        __stwb(static_cast<Word*>(task.out) + row * words.value() + column, word);
      }
    }
  });
}

// How many rows a thread has in flight.
constexpr int kBatch = 4;

// Adds the terms in the CPU kernel's order.
template <class T, int kWidth>
__global__ void combine_rows(int64_t count, const CombineRows task, const Divisor packs) {
  for_each_item(count, [&](int64_t token) {
    const int64_t column = packs.take_from(token) * kWidth;
    const auto read = [&](const void* matrix, int64_t row) {
      return load_pack<kWidth>(static_cast<const T*>(matrix) + row * task.columns + column);
    };
    Floats<kWidth> total{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (task.skips[i] != nullptr) {
        total = total + widen(read(task.skips[i], token));
      }
    }
    const int64_t end = (token + 1) * task.slots.k;
#pragma unroll 1
    for (int64_t first = token * task.slots.k; first < end; first += kBatch) {
      float weights[kBatch];
      int64_t rows[kBatch];
      Pack<T, kWidth> terms[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int64_t slot = smaller(first + j, end - 1);
        weights[j] = first + j >= end ? 0 : task.weights == nullptr ? 1 : task.weights[slot];
        rows[j] = task.slots.rows[slot];
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (weights[j] != 0 && rows[j] >= 0) {
          terms[j] = read(task.x, rows[j]);
        }
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (weights[j] != 0 && rows[j] >= 0) {
          total = total + widen(terms[j]) * weights[j];
        }
        if (weights[j] != 0 && task.bias != nullptr) {
          total = total + widen(read(task.bias, task.experts[first + j])) * weights[j];
        }
      }
    }
    store(static_cast<T*>(task.out) + token * task.columns + column, total);
  });
}

constexpr int kHeldOfSlot = 2;

// A team takes a slot. The k slots of a token run side by side, so all but one find its dout in the cache.
template <class T, int kWidth>
__global__ void __launch_bounds__(kLargestBlock)
    combine_rows_backward(const CombineRowsBackward task, const Divisor k) {
  using Operands = Pair<Pack<T, kWidth>>;
  const int64_t n = task.columns;
  const bool weighted = task.weights != nullptr;
  for_each_row(task.slots.tokens * task.slots.k, [&](int64_t slot, bool active) {
    int64_t token = slot;
    k.take_from(token);
    const int64_t row = task.slots.rows[slot];
    const T* dout = static_cast<const T*>(task.dout) + token * n;
    const T* x = weighted && row >= 0 ? static_cast<const T*>(task.x) + row * n : dout;
    const float weight = weighted ? task.weights[slot] : 1;
    const auto held = hold_row<kWidth, kHeldOfSlot>(n, active && row >= 0, [&](int64_t i) {
      return Operands{load_pack<kWidth>(dout + i), load_pack<kWidth>(x + i)};
    });
    float products = 0;
    held.each([&](int64_t i, Operands in, int /*k*/) {
      products += dot(widen(in.first), widen(in.second));
      store(static_cast<T*>(task.dx) + row * n + i, widen(in.first) * weight);
    });
    if (weighted) {
      products = team_sum(products);
      if (active && threadIdx.x == 0) {
        task.dweights[slot] = products;
      }
    }
  });
}

}  // namespace

template <>
void run(const SpreadRows& task, Gpu& gpu) {
  with_word(Alignment().of_addresses({task.x, task.out}).of_lengths({task.row_bytes}), [&]<class Word>(Word) {
    const int64_t words = task.row_bytes / static_cast<int64_t>(sizeof(Word));
    launch_items(gpu, spread_rows<Word>, task.slots.tokens * words, task, Divisor(words));
  });
}

template <>
void run(const CombineRows& task, Gpu& gpu) {
  with_pack(task.dtype, {task.x, task.bias, task.skips[0], task.skips[1], task.out}, {task.columns},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              const int64_t packs = task.columns / kWidth;
              launch_items(gpu, combine_rows<T, kWidth>, task.slots.tokens * packs, task, Divisor(packs));
            });
}

template <>
void run(const CombineRowsBackward& task, Gpu& gpu) {
  with_pack(task.dtype, {task.dout, task.x, task.dx}, {task.columns}, [&]<class T, int kWidth>(Pack<T, kWidth>) {
    launch_rows(gpu, combine_rows_backward<T, kWidth>, task.slots.tokens * task.slots.k,
                divide_up(task.columns / kWidth, kHeldOfSlot), task, Divisor(task.slots.k));
  });
}

}  // namespace torch_npu::kernels::cuda
