// Large planes are processed one at a time, with the channel's values as scalars. Small ones would leave vectors
// mostly empty, so there a whole [channels * plane] row is processed against per-column copies of those values.
#include "kernels/batch_norm.h"

#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {
namespace {

constexpr int64_t kLargePlane = 32;

// `rows` per-channel vectors, each value repeated for the elements of its plane.
class PerColumn {
 public:
  PerColumn(const ChannelShape& shape, const float* values, int64_t rows)
      : scratch_(rows, shape.channels * shape.plane * int64_t{sizeof(float)}) {
    for (int64_t r = 0; r < rows; ++r) {
      auto* column = static_cast<float*>(scratch_.row(r));
      for (int64_t channel = 0; channel < shape.channels; ++channel) {
        for (int64_t i = 0; i < shape.plane; ++i) {
          *column++ = values[r * shape.channels + channel];
        }
      }
    }
  }

  const float* operator[](int64_t row) const { return static_cast<const float*>(scratch_.row(row)); }

 private:
  Scratch scratch_;
};

// The sums of one vector of columns. They are doubles so that one pass gives an accurate variance.
struct LaneSums {
  Doubles first[2];
  Doubles second[2];

  template <int kHalf, bool kWithDy>
  NPU_INLINE void add(Vec x, Vec shift, Vec dy) {
    const Doubles d = to_doubles<kHalf>(x) - to_doubles<kHalf>(shift);
    const Doubles u = kWithDy ? to_doubles<kHalf>(dy) : d;
    first[kHalf] += u;
    second[kHalf] += u * d;
  }

  void add_lane_to(int64_t lane, double& first_total, double& second_total) const {
    first_total += first[lane / (kLanes / 2)][lane % (kLanes / 2)];
    second_total += second[lane / (kLanes / 2)][lane % (kLanes / 2)];
  }
};

template <class T, bool kWithDy>
NPU_INLINE void accumulate(LaneSums& sums, const ChannelSums& task, int64_t at, Vec shift, int64_t count) {
  const Vec x = load(static_cast<const T*>(task.x) + at, count);
  const Vec dy = kWithDy ? load(static_cast<const T*>(task.dy) + at, count) : Vec{};
  if (count < kLanes) {
    shift = keep_first(shift, count);
  }
  sums.add<0, kWithDy>(x, shift, dy);
  sums.add<1, kWithDy>(x, shift, dy);
}

template <class T, bool kWithDy>
void sum_planes(const ChannelSums& task) {
  const int64_t batch = task.shape.batch;
  const int64_t channels = task.shape.channels;
  const int64_t plane = task.shape.plane;
  const Scratch scratch(1, 2 * batch * channels * int64_t{sizeof(double)});
  auto* totals = static_cast<double*>(scratch.row(0));
  parallel_for(batch * channels, plane, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      const Vec shift = splat(task.shift[p % channels]);
      LaneSums sums{};
      for_each_vector(
          plane, [&](int64_t i, int64_t count) { accumulate<T, kWithDy>(sums, task, p * plane + i, shift, count); });
      const Doubles first = sums.first[0] + sums.first[1];
      const Doubles second = sums.second[0] + sums.second[1];
      totals[2 * p] = totals[2 * p + 1] = 0;
      for (int64_t lane = 0; lane < kLanes / 2; ++lane) {
        totals[2 * p] += first[lane];
        totals[2 * p + 1] += second[lane];
      }
    }
  });
  for (int64_t n = 0; n < batch; ++n) {
    for (int64_t channel = 0; channel < channels; ++channel, totals += 2) {
      task.first[channel] += totals[0];
      task.second[channel] += totals[1];
    }
  }
}

template <class T, bool kWithDy>
void sum_rows(const ChannelSums& task) {
  const int64_t columns = task.shape.channels * task.shape.plane;
  const int64_t bytes = divide_up(columns, kLanes) * int64_t{sizeof(LaneSums)};
  const RowBlocks blocks(task.shape.batch);
  const PerColumn shifts(task.shape, task.shift, 1);
  const Scratch partials(blocks.count, bytes);
  parallel_for(blocks.count, blocks.first_row(1) * columns, [&](int64_t begin, int64_t end) {
    const float* shift = shifts[0];
    for (int64_t block = begin; block < end; ++block) {
      auto* sums = static_cast<LaneSums*>(std::memset(partials.row(block), 0, bytes));
      for (int64_t row = blocks.first_row(block), last = blocks.first_row(block + 1); row < last; ++row) {
        for_each_vector(columns, [&](int64_t i, int64_t count) {
          accumulate<T, kWithDy>(sums[i / kLanes], task, row * columns + i, load(shift + i, count), count);
        });
      }
    }
  });
  for (int64_t block = 0; block < blocks.count; ++block) {
    const auto* sums = static_cast<const LaneSums*>(partials.row(block));
    for (int64_t channel = 0, column = 0; channel < task.shape.channels; ++channel) {
      for (int64_t i = 0; i < task.shape.plane; ++i, ++column) {
        sums[column / kLanes].add_lane_to(column % kLanes, task.first[channel], task.second[channel]);
      }
    }
  }
}

// `dy` is empty or one pointer, so one formula serves both directions.
template <class T, class... Dy>
void affine(const ChannelAffine& task, const Dy*... dy) {
  const ChannelShape shape = task.shape;
  const T* x = static_cast<const T*>(task.x);
  const Output<T> y(task.y, shape.batch * shape.channels * shape.plane);
  const auto formula = [](Vec shift, Vec x_scale, Vec offset, [[maybe_unused]] Vec dy_scale, Vec v, auto... grad) {
    return (((v - shift) * x_scale + offset) + ... + (grad * dy_scale));
  };
  if (shape.plane >= kLargePlane) {
    parallel_for(shape.batch * shape.channels, shape.plane, [&](int64_t begin, int64_t end) {
      for (int64_t p = begin; p < end; ++p) {
        const float* c = task.coefficients + p % shape.channels;
        const Vec k[] = {splat(c[0]), splat(c[shape.channels]), splat(c[2 * shape.channels]),
                         splat(c[3 * shape.channels])};
        const int64_t at = p * shape.plane;
        map(
            shape.plane, y + at, [=](auto... v) { return formula(k[0], k[1], k[2], k[3], v...); }, x + at,
            (dy + at)...);
      }
    });
    return;
  }
  const int64_t columns = shape.channels * shape.plane;
  const PerColumn k(shape, task.coefficients, 4);
  parallel_for(shape.batch, columns, [&](int64_t begin, int64_t end) {
    const float* rows[] = {k[0], k[1], k[2], k[3]};
    for (int64_t at = begin * columns; at < end * columns; at += columns) {
      map(columns, y + at, formula, rows[0], rows[1], rows[2], rows[3], x + at, (dy + at)...);
    }
  });
}

}  // namespace

template <>
void run<kIsa>(const ChannelSums& task) {
  for (int64_t channel = 0; channel < task.shape.channels; ++channel) {
    task.first[channel] = task.second[channel] = 0;
  }
  with_element_type(task.shape.dtype, [&]<class T>(T) {
    if (task.shape.plane >= kLargePlane) {
      task.dy != nullptr ? sum_planes<T, true>(task) : sum_planes<T, false>(task);
    } else {
      task.dy != nullptr ? sum_rows<T, true>(task) : sum_rows<T, false>(task);
    }
  });
}

template <>
void run<kIsa>(const ChannelAffine& task) {
  with_element_type(task.shape.dtype, [&]<class T>(T) {
    task.dy != nullptr ? affine<T>(task, static_cast<const T*>(task.dy)) : affine<T>(task);
  });
}

}  // namespace torch_npu::kernels
