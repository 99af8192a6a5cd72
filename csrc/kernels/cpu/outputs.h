// The skeleton's `fill` for kernels that compute several outputs together, or whose rows are short.
#pragma once

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

// One vector for each output.
template <size_t kCount>
struct Vecs {
  Vec of[kCount];
};

// Writes value(i, count).of[k] to each vector of outs[k][0, n). Call it inside a parallel_for. Outputs may be aligned
// differently, so they are streamed only if all consist of whole cache lines.
template <size_t kCount, class T, class Value>
NPU_INLINE void fill_each(int64_t n, const Output<T> (&outs)[kCount], const Value value) {
  uintptr_t boundaries = n * sizeof(T);
  T* data[kCount];
  for (size_t k = 0; k < kCount; ++k) {
    data[k] = outs[k].data;
    boundaries |= reinterpret_cast<uintptr_t>(data[k]);
  }
  const bool streaming = outs[0].streaming && boundaries % 64 == 0;
  int64_t i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    const Vecs<kCount> first = value(i, kLanes);
    const Vecs<kCount> second = value(i + kLanes, kLanes);
    for (size_t k = 0; k < kCount; ++k) {
      store_pair(data[k] + i, first.of[k], second.of[k], streaming);
    }
  }
  for (; i < n; i += kLanes) {
    const int64_t count = smaller(n - i, kLanes);
    const Vecs<kCount> rest = value(i, count);
    for (size_t k = 0; k < kCount; ++k) {
      store(data[k] + i, rest.of[k], count);
    }
  }
}

// The even and the odd elements of `count` pairs.
template <class T>
NPU_INLINE Vecs<2> load_unzipped(const T* from, int64_t count) {
  const Vec low = load(from, smaller(2 * count, kLanes));
  const Vec high = 2 * count > kLanes ? load(from + kLanes, 2 * count - kLanes) : Vec{};
  return {{shuffle<Unzip<0>>(low, high), shuffle<Unzip<1>>(low, high)}};
}

}  // namespace
}  // namespace torch_npu::kernels
