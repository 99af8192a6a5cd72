#include "kernels/rotary.h"

#include "kernels/cpu/outputs.h"
#include "kernels/formulas.h"

namespace torch_npu::kernels {
namespace {

struct SwapNeighbours {
  static constexpr int lane(int i) { return i + 1 - i % 2 * 2; }
};

NPU_INLINE Vec swap(Vec v) { return shuffle<SwapNeighbours>(v, v); }
NPU_INLINE Vec negate_firsts(Vec v) {
  return v * from_lanes([](int64_t i) { return i % 2 == 0 ? -1.0F : 1.0F; });
}

template <Pairing kPairing, bool kTransposed, class T, class Table>
NPU_INLINE void turn_row(int64_t width, const T* x, const Table* cos, const Table* sin, Output<T> y) {
  if constexpr (kPairing == Pairing::kNeighbours) {
    fill_each(width, {y}, [=](int64_t i, int64_t count) {
      const Vec v = load(x + i, count);
      const Vec s = negate_firsts(load(sin + i, count));
      return Vecs<1>{{v * load(cos + i, count) + (kTransposed ? swap(v) * swap(s) : swap(v) * s)}};
    });
  } else {
    const int64_t half = width / 2;
    fill_each(half, {y, y + half}, [=](int64_t i, int64_t count) {
      const auto halves = [=](const auto* row) { return Vecs<2>{{load(row + i, count), load(row + half + i, count)}}; };
      const auto [x1, x2] = (kPairing == Pairing::kUnzipped ? load_unzipped(x + 2 * i, count) : halves(x)).of;
      const auto [c1, c2] = halves(cos).of;
      const auto [s1, s2] = halves(sin).of;
      const auto [y1, y2] = turn_pair<Vec>({x1, x2}, {c1, c2}, {s1, s2}, kTransposed);
      return Vecs<2>{{y1, y2}};
    });
  }
}

// Rewriting a line that has just been read costs no extra traffic, so only a separate output is streamed.
template <class T>
Output<T> output_for(const void* x, void* y, int64_t elements) {
  return Output<T>(y, x == y ? 0 : elements);
}

template <Pairing kPairing, bool kTransposed, class T>
void turn_rows(const Rotary& task) {
  int64_t rows = 1;
  for (const Rotary::Dim& dim : task.dims) {
    rows *= dim.size;
  }
  parallel_for(rows, task.width, [&](int64_t begin, int64_t end) {
    const int64_t width = task.width;
    const Rotary::Dim inner = task.dims[Rotary::kDims - 1];
    for (int64_t row = begin; row < end;) {
      const T* x = static_cast<const T*>(task.x);
      const T* cos = static_cast<const T*>(task.cos);
      const T* sin = static_cast<const T*>(task.sin);
      Output<T> y = output_for<T>(task.x, task.y, rows * width);
      for (int64_t d = Rotary::kDims - 1, rest = row; rest > 0; --d) {
        const Rotary::Dim& dim = task.dims[d];
        const int64_t index = rest % dim.size;
        rest /= dim.size;
        x += index * dim.x;
        cos += index * dim.cos;
        sin += index * dim.sin;
        y = y + index * dim.y;
      }
      const int64_t run = smaller(end - row, inner.size - row % inner.size);
      for (int64_t i = 0; i < run; ++i) {
        turn_row<kPairing, kTransposed>(width, x + i * inner.x, cos + i * inner.cos, sin + i * inner.sin,
                                        y + i * inner.y);
      }
      row += run;
    }
  });
}

// dcos += dy * x,  dsin += dy * (x turned by a quarter)
template <class T>
NPU_INLINE void add_table_terms(Pairing pairing, int64_t width, const T* dy, const T* x, float* dcos, float* dsin) {
  const auto add = [=](int64_t i, int64_t count, Vec along, Vec across) {
    const Vec grad = load(dy + i, count);
    store(dcos + i, load(dcos + i, count) + grad * along, count);
    store(dsin + i, load(dsin + i, count) + grad * across, count);
  };
  if (pairing == Pairing::kNeighbours) {
    return for_each_vector(width, [=](int64_t i, int64_t count) {
      const Vec v = load(x + i, count);
      add(i, count, v, negate_firsts(swap(v)));
    });
  }
  const int64_t half = width / 2;
  for_each_vector(half, [=](int64_t i, int64_t count) {
    const Vec x1 = load(x + i, count);
    const Vec x2 = load(x + half + i, count);
    add(i, count, x1, -x2);
    add(half + i, count, x2, x1);
  });
}

// Expands the cosines or the sines of a token to one for each element. `table` has room for two vectors more.
template <Pairing kPairing, class Cache>
NPU_INLINE void expand_angles(const CachedRotary& task, int64_t token, const Cache* cache, float* table) {
  const int64_t half = task.width / 2;
  for_each_vector(half, [&](int64_t i, int64_t count) {
    const auto along = [&](int64_t axis) {
      return load(cache + task.positions[axis * task.tokens + token] * task.width + i, count);
    };
    Vec v = along(0);
    for (int64_t axis = 1; axis < task.axes; ++axis) {
      v = load(task.axis_of_pair + i, count) == static_cast<float>(axis) ? along(axis) : v;
    }
    if constexpr (kPairing == Pairing::kNeighbours) {
      store(table + 2 * i, shuffle<Zip<0>>(v, v));
      store(table + 2 * i + kLanes, shuffle<Zip<1>>(v, v));
    } else {
      store(table + i, v, count);
      store(table + half + i, v, count);
    }
  });
}

template <Pairing kPairing, class T>
void turn_tokens(const CachedRotary& task) {
  const int64_t table_length = task.width + 2 * kLanes;
  const PerThread<float> tables(task.tokens, 2 * table_length);
  const int64_t cost = (task.operands[0].count + task.operands[1].count) * task.head_size;
  parallel_for(task.tokens, cost, [&](int64_t begin, int64_t end) {
    const int64_t width = task.width;
    const int64_t head_size = task.head_size;
    float* cos = tables.mine();
    float* sin = cos + table_length;
    for (int64_t token = begin; token < end; ++token) {
      const auto expand = [&](const auto* cache) {
        expand_angles<kPairing>(task, token, cache, cos);
        expand_angles<kPairing>(task, token, cache + width / 2, sin);
      };
      task.float_cache ? expand(static_cast<const float*>(task.cache)) : expand(static_cast<const T*>(task.cache));
      for (const CachedRotary::Heads heads : task.operands) {
        const bool in_place = heads.x == heads.y;
        const Output<T> out = output_for<T>(heads.x, heads.y, task.tokens * heads.count * head_size);
        for (int64_t head = 0; head < heads.count; ++head) {
          const int64_t offset = token * heads.token_stride + head * heads.head_stride;
          const T* x = static_cast<const T*>(heads.x) + offset;
          const Output<T> y = out + (in_place ? offset : (token * heads.count + head) * head_size);
          turn_row<kPairing, false>(width, x, cos, sin, y);
          if (!in_place && width < head_size) {
            std::memcpy(y.data + width, x + width, (head_size - width) * sizeof(T));
          }
        }
      }
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const Rotary& task) {
  using enum Pairing;
  with_element_type(task.dtype, [&]<class T>(T) {
    switch (task.pairing) {
      case kHalves:
        return task.transposed ? turn_rows<kHalves, true, T>(task) : turn_rows<kHalves, false, T>(task);
      case kNeighbours:
        return task.transposed ? turn_rows<kNeighbours, true, T>(task) : turn_rows<kNeighbours, false, T>(task);
      case kUnzipped:
        return turn_rows<kUnzipped, false, T>(task);
    }
  });
}

template <>
void run<kIsa>(const RotaryTableGradient& task) {
  const int64_t width = task.width;
  const PerThread<float> sums(task.rows, 2 * width);
  with_element_type(task.dtype, [&]<class T>(T) {
    parallel_for(task.rows, task.term_count * width, [&](int64_t begin, int64_t end) {
      float* dcos = sums.mine();
      float* dsin = dcos + width;
      for (int64_t row = begin; row < end; ++row) {
        std::memset(dcos, 0, 2 * width * sizeof(float));
        for (int64_t term = 0; term < task.term_count; ++term) {
          const int64_t offset = task.starts[row] + task.terms[term];
          add_table_terms(task.pairing, width, static_cast<const T*>(task.dy) + offset,
                          static_cast<const T*>(task.x) + offset, dcos, dsin);
        }
        const auto rounded = [](Vec v) { return v; };
        map(width, Output<T>(task.dcos, 0) + row * width, rounded, dcos);
        map(width, Output<T>(task.dsin, 0) + row * width, rounded, dsin);
      }
    });
  });
}

template <>
void run<kIsa>(const CachedRotary& task) {
  using enum Pairing;
  with_element_type(task.dtype, [&]<class T>(T) {
    task.pairing == kHalves ? turn_tokens<kHalves, T>(task) : turn_tokens<kNeighbours, T>(task);
  });
}

}  // namespace torch_npu::kernels
