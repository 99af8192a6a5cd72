// A thread turns a pack of pairs. It reads both elements of each before it writes either, so y may be x.
#include "kernels/cuda/skeleton.cuh"
#include "kernels/rotary.h"

namespace torch_npu::kernels::cuda {
namespace {

template <int kWidth>
using Pairs = Pair<Floats<kWidth>>;

// The two packs of a row that hold its pairs from `pair` on.
template <int kWidth>
struct Place {
  NPU_DEVICE Place(bool neighbours, int64_t half, int64_t pair)
      : neighbours(neighbours), first(neighbours ? 2 * pair : pair), second(first + (neighbours ? kWidth : half)) {}

  template <class T>
  NPU_DEVICE Pairs<kWidth> read(const T* row) const {
    const Floats<kWidth> a = load<kWidth>(row + first);
    const Floats<kWidth> b = load<kWidth>(row + second);
    const auto joined = [&](int i) { return i < kWidth ? a.of[i % kWidth] : b.of[i % kWidth]; };
    return {make_pack<kWidth>([&](int i) { return neighbours ? joined(2 * i) : a.of[i]; }),
            make_pack<kWidth>([&](int i) { return neighbours ? joined(2 * i + 1) : b.of[i]; })};
  }

  template <class T>
  NPU_DEVICE void write(T* row, Pairs<kWidth> pairs) const {
    const auto zipped = [&](int i) { return i % 2 == 0 ? pairs.first.of[i / 2] : pairs.second.of[i / 2]; };
    store(row + first, make_pack<kWidth>([&](int i) { return neighbours ? zipped(i) : pairs.first.of[i]; }));
    store(row + second, make_pack<kWidth>([&](int i) { return neighbours ? zipped(kWidth + i) : pairs.second.of[i]; }));
  }

  bool neighbours;
  int64_t first;
  int64_t second;
};

struct RotarySizes {
  Divisor packs;
  Divisor dims[Rotary::kDims];
};

template <class T, int kWidth>
__global__ void rotary(int64_t count, const Rotary task, const RotarySizes sizes) {
  for_each_item(count, [&](int64_t item) {
    const int64_t pair = sizes.packs.take_from(item) * kWidth;
    const T* x = static_cast<const T*>(task.x);
    const T* cos = static_cast<const T*>(task.cos);
    const T* sin = static_cast<const T*>(task.sin);
    T* y = static_cast<T*>(task.y);
#pragma unroll
    for (int d = Rotary::kDims - 1; d >= 0; --d) {
      if (const Rotary::Dim& dim = task.dims[d]; dim.size > 1) {
        const int64_t index = sizes.dims[d].take_from(item);
        x += index * dim.x;
        cos += index * dim.cos;
        sin += index * dim.sin;
        y += index * dim.y;
      }
    }
    const Place<kWidth> in(task.pairing != Pairing::kHalves, task.width / 2, pair);
    const Place<kWidth> out(task.pairing == Pairing::kNeighbours, task.width / 2, pair);
    out.write(y, turn_pair(in.read(x), out.read(cos), out.read(sin), task.transposed));
  });
}

// dcos sums dy * x, and dsin sums dy * (x turned by a quarter).
template <class T, int kWidth>
__global__ void rotary_table_gradient(int64_t count, const RotaryTableGradient task, const Divisor packs) {
  for_each_item(count, [&](int64_t row) {
    const Place<kWidth> place(task.pairing == Pairing::kNeighbours, task.width / 2, packs.take_from(row) * kWidth);
    Pairs<kWidth> dcos{};
    Pairs<kWidth> dsin{};
#pragma unroll 1
    for (int64_t term = 0; term < task.term_count; ++term) {
      const int64_t offset = task.starts[row] + task.terms[term];
      const Pairs<kWidth> dy = place.read(static_cast<const T*>(task.dy) + offset);
      const Pairs<kWidth> x = place.read(static_cast<const T*>(task.x) + offset);
      dcos = {dcos.first + dy.first * x.first, dcos.second + dy.second * x.second};
      dsin = {dsin.first - dy.first * x.second, dsin.second + dy.second * x.first};
    }
    place.write(static_cast<T*>(task.dcos) + row * task.width, dcos);
    place.write(static_cast<T*>(task.dsin) + row * task.width, dsin);
  });
}

// The cosines and the sines of a token's pairs from `pair` on.
template <int kWidth, class Cache>
NPU_DEVICE Pairs<kWidth> angles_of(const CachedRotary& task, int64_t token, int64_t pair) {
  const auto along = [&](int64_t axis) {
    const Cache* row = static_cast<const Cache*>(task.cache) + task.positions[axis * task.tokens + token] * task.width;
    return Place<kWidth>(false, task.width / 2, pair).read(row);
  };
  Pairs<kWidth> angles = along(0);
#pragma unroll 1
  for (int64_t axis = 1; axis < task.axes; ++axis) {
    const Pairs<kWidth> others = along(axis);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (task.axis_of_pair[pair + i] == static_cast<float>(axis)) {
        angles.first.of[i] = others.first.of[i];
        angles.second.of[i] = others.second.of[i];
      }
    }
  }
  return angles;
}

// A head has an item for each pack of pairs, and then one for each pack that passes through to a separate y.
template <class T, int kWidth>
__global__ void cached_rotary(int64_t count, const SurveyedRotary surveyed, const CachedRotary::Heads heads,
                              const Divisor items, const Divisor head_count) {
  const CachedRotary& task = surveyed.rotary;
  if (surveyed.findings->refused != 0) {
    return;
  }
  for_each_item(count, [&](int64_t token) {
    const int64_t pair = items.take_from(token) * kWidth;
    const int64_t head = head_count.take_from(token);
    const int64_t offset = token * heads.token_stride + head * heads.head_stride;
    const T* x = static_cast<const T*>(heads.x) + offset;
    T* y = static_cast<T*>(heads.y) + (heads.x == heads.y ? offset : (token * heads.count + head) * task.head_size);
    const int64_t half = task.width / 2;
    if (pair >= half) {
      return store_pack(y + half + pair, load_pack<kWidth>(x + half + pair));
    }
    const Place<kWidth> place(task.pairing == Pairing::kNeighbours, half, pair);
    const Pairs<kWidth> values = place.read(x);
    const Pairs<kWidth> angles = task.float_cache || std::is_same_v<T, float>
                                     ? angles_of<kWidth, float>(task, token, pair)
                                     : angles_of<kWidth, T>(task, token, pair);
    place.write(y, turn_pair(values, {angles.first, angles.first}, {angles.second, angles.second}, false));
  });
}

}  // namespace

template <>
void run(const Rotary& task, Gpu& gpu) {
  RotarySizes sizes;
  int64_t rows = 1;
  uint64_t strides = 0;  // has the lowest set bit of any of them
  for (int d = 0; d < Rotary::kDims; ++d) {
    const Rotary::Dim& dim = task.dims[d];
    sizes.dims[d] = Divisor(dim.size);
    rows *= dim.size;
    for (const int64_t stride : {dim.x, dim.cos, dim.sin, dim.y}) {
      strides |= static_cast<uint64_t>(stride);
    }
  }
  with_pack(task.dtype, {task.x, task.cos, task.sin, task.y}, {task.width / 2, static_cast<int64_t>(strides)},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              const int64_t packs = task.width / 2 / kWidth;
              sizes.packs = Divisor(packs);
              launch_items(gpu, rotary<T, kWidth>, rows * packs, task, sizes);
            });
}

template <>
void run(const RotaryTableGradient& task, Gpu& gpu) {
  with_pack(task.dtype, {task.dy, task.x, task.dcos, task.dsin}, {task.width / 2},
            [&]<class T, int kWidth>(Pack<T, kWidth>) {
              const int64_t packs = task.width / 2 / kWidth;
              launch_items(gpu, rotary_table_gradient<T, kWidth>, task.rows * packs, task, Divisor(packs));
            });
}

template <>
void run(const SurveyedRotary& task, Gpu& gpu) {
  const CachedRotary& rotary = task.rotary;
  const int64_t half = rotary.width / 2;
  for (const CachedRotary::Heads& heads : rotary.operands) {
    with_pack(rotary.dtype, {heads.x, heads.y, rotary.cache},
              {half, rotary.head_size, heads.token_stride, heads.head_stride},
              [&]<class T, int kWidth>(Pack<T, kWidth>) {
                const int64_t items = (heads.x == heads.y ? half : rotary.head_size - half) / kWidth;
                launch_items(gpu, cached_rotary<T, kWidth>, rotary.tokens * heads.count * items, task, heads,
                             Divisor(items), Divisor(heads.count));
              });
  }
}

}  // namespace torch_npu::kernels::cuda
