// The loops that kernels share. They own dtypes, tails and threads, and a kernel adds only float arithmetic.
#pragma once

#include "kernels/cpu/load_store.h"
#include "kernels/host.h"

namespace torch_npu::kernels {
namespace {

// Calls body(T{}) with the element type of `dtype`.
template <class Body>
void with_element_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat:
      return body(float{});
    case Dtype::kHalf:
      return body(Half{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
  }
}

// Waking a thread takes about as long as streaming this many elements.
constexpr int64_t kGrain = 32768;

// Calls body(begin, end) on ranges of [0, count), whose items have `cost` elements each.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  // Flattened, so that no lambda of a kernel is left as a call in its inner loop.
  const auto call = [](const void* context, int64_t begin, int64_t end) __attribute__((flatten)) {
    (*static_cast<const Body*>(context))(begin, end);
    finish_streaming();
  };
  parallel_ranges(count, divide_up(kGrain, larger<int64_t>(cost, 1)), call, &body);
}

// `length` elements of workspace for each thread of a parallel_for over `count` items.
template <class T>
class PerThread {
 public:
  PerThread(int64_t count, int64_t length) : scratch_(smaller(count, thread_count()), length * int64_t{sizeof(T)}) {}
  T* mine() const { return static_cast<T*>(scratch_.row(thread_index())); }

 private:
  Scratch scratch_;
};

// Rows cut into blocks that each keep partial sums of the columns. The cut does not depend on the thread count, so
// neither does the result. A block of 32 rows or more makes its partial sums cheap.
struct RowBlocks {
  explicit RowBlocks(int64_t total) : rows(total), count(smaller<int64_t>(divide_up(total, 32), 64)) {}
  int64_t first_row(int64_t block) const { return rows / count * block + smaller(block, rows % count); }

  int64_t rows;
  int64_t count;
};

// Calls step(i, count) for each vector of [0, n). `count` is the constant kLanes but for the tail.
template <class Step>
NPU_INLINE void for_each_vector(int64_t n, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    step(i, kLanes);
  }
  if (i < n) {
    step(i, n - i);
  }
}

// Where a kernel writes. An output of 16 MiB, with its input, overflows a typical last-level cache. Nothing would
// find it there afterwards, so it is streamed, which saves a third of the memory traffic.
template <class T>
struct Output {
  Output(void* start, int64_t elements) : data(static_cast<T*>(start)), streaming(elements * sizeof(T) >= 16U << 20) {}

  Output operator+(int64_t offset) const {
    Output moved = *this;
    moved.data += offset;
    return moved;
  }

  T* data;
  bool streaming;
};

// Writes value(i, count) to each vector of out[0, n). Call it inside a parallel_for.
template <class T, class Value>
NPU_INLINE void fill(int64_t n, Output<T> out, const Value value) {
  const auto one_at_a_time = [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i += kLanes) {
      const int64_t count = smaller(end - i, kLanes);
      store(out.data + i, value(i, count), count);
    }
  };
  // A short row is mostly shared cache lines, which stream badly.
  const bool streaming = out.streaming && n >= 256;
  const uintptr_t unaligned_bytes = -reinterpret_cast<uintptr_t>(out.data) % (2 * sizeof(Packed<T>));
  int64_t i = streaming ? static_cast<int64_t>(unaligned_bytes / sizeof(T)) : 0;
  one_at_a_time(0, i);
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    const Vec first = value(i, kLanes);
    store_pair(out.data + i, first, value(i + kLanes, kLanes), streaming);
  }
  one_at_a_time(i, n);
}

// out[i] = f(in[i]...)
template <class T, class F, class... In>
NPU_INLINE void map(int64_t n, Output<T> out, const F f, const In*... in) {
  fill(n, out, [=]([[maybe_unused]] int64_t i, [[maybe_unused]] int64_t count) { return f(load(in + i, count)...); });
}

template <class T, class F, class... In>
void parallel_map(int64_t n, T* out, const F f, const In*... in) {
  constexpr int64_t kPiece = 1024;  // whole cache lines, so threads never share one
  parallel_for(divide_up(n, kPiece), kPiece, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kPiece;
    map(smaller(end * kPiece, n) - first, Output<T>(out, n) + first, f, (in + first)...);
  });
}

// The sum of f(in[i]...). Four accumulators hide the latency of addition, and are emptied into a double often
// enough that the error does not grow with n.
template <class F, class... In>
NPU_INLINE double sum(int64_t n, const F f, const In*... in) {
  constexpr int64_t kStep = 4 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < n;) {
    const int64_t end = smaller(n, i + 64 * kStep);
    Vec partial[4] = {};
    for (; i + kStep <= end; i += kStep) {
      for (int64_t k = 0; k < 4; ++k) {
        partial[k] += f(load(in + i + k * kLanes)...);
      }
    }
    for (; i < end; i += kLanes) {
      const int64_t count = smaller(end - i, kLanes);
      partial[0] += keep_first(f(load(in + i, count)...), count);
    }
    total += sum_lanes((partial[0] + partial[1]) + (partial[2] + partial[3]));
  }
  return total;
}

}  // namespace
}  // namespace torch_npu::kernels
