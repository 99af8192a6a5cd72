// The outputs that copied an input form a box. For a group of input rows, the boxes are first summed over depth and
// height, which adds whole rows, and then over width, which is the part that needs shuffling.
#include "kernels/cpu/skeleton.h"
#include "kernels/upsample.h"

namespace torch_npu::kernels {
namespace {

// Input i was copied by the outputs from runs[i] up to runs[i + 1].
class Runs {
 public:
  explicit Runs(const UpsampleAxis& axis)
      : scratch_(1, (axis.input + 1) * int64_t{sizeof(int32_t)}), first_(static_cast<int32_t*>(scratch_.row(0))) {
    // Marks the end of each run, then carries the marks over the empty ones; neither loop branches on the data.
    std::memset(first_, 0, (axis.input + 1) * sizeof(int32_t));
    for (int32_t output = 0; output < axis.output; ++output) {
      first_[axis.source[output] + 1] = output + 1;
    }
    int32_t longest = 0;
    for (int32_t i = 1, start = 0; i <= axis.input; ++i) {
      const int32_t end = larger(first_[i], start);
      longest = larger(longest, end - start);
      first_[i] = start = end;
    }
    longest_ = longest;
  }

  int64_t operator[](int64_t input) const { return first_[input]; }
  const int32_t* data() const { return first_; }
  int64_t longest() const { return longest_; }

 private:
  Scratch scratch_;
  int32_t* first_;
  int64_t longest_ = 0;
};

// Sums the runs of `rows` consecutive rows of floats. Narrow rows are grouped so that vectors stay full.
class WidthSums {
 public:
  static constexpr int64_t kGroupElements = 512;

  explicit WidthSums(const UpsampleAxis& width)
      : width_(width),
        runs_(width),
        rows_(larger<int64_t>(1, kGroupElements / larger(width.input, width.output))),
        method_(choose()),
        taps_(method_ == Method::kTaps ? runs_.longest() : 0),
        offsets_(1, (taps_ + 1) * divide_up(rows_ * width.input, kLanes) * kLanes * int64_t{sizeof(int32_t)}) {
    if (method_ == Method::kTaps) {
      fill_offsets();
    }
  }

  int64_t rows() const { return rows_; }

  // The rows, room for whole vectors to run past their end, and a last element that is kept zero.
  int64_t buffer_length() const { return rows_ * width_.output + 4 * kLanes + 1; }

  template <class T>
  void operator()(const float* buffer, int64_t rows, T* result) const {
    const int64_t n = rows * width_.input;
    if (method_ == Method::kPairs) {
      for_each_vector(n, [&](int64_t i, int64_t count) {
        const Vec low = load(buffer + 2 * i);
        const Vec high = load(buffer + 2 * i + kLanes);
        store(result + i, shuffle<Unzip<0>>(low, high) + shuffle<Unzip<1>>(low, high), count);
      });
    } else if (method_ == Method::kTaps) {
      const auto* table = static_cast<const int32_t*>(offsets_.row(0));
      const auto zero = static_cast<int32_t>(buffer_length() - 1);
      for_each_vector(n, [=, taps = taps_](int64_t i, int64_t count) {
        store(result + i, sum_taps(buffer, table + i * (taps + 1), taps, zero), count);
      });
    } else {
      for (int64_t row = 0; row < rows; ++row, buffer += width_.output, result += width_.input) {
        for_each_vector(width_.input, [&](int64_t i, int64_t count) {
          float totals[kLanes] = {};
          for (int64_t k = 0; k < count; ++k) {
            const int64_t first = runs_[i + k];
            totals[k] = static_cast<float>(sum(runs_[i + k + 1] - first, [](Vec v) { return v; }, buffer + first));
          }
          store(result + i, load(totals), count);
        });
      }
    }
  }

 private:
  enum class Method : uint8_t {
    kPairs,  // every run has two outputs
    kTaps,   // short runs: lane i adds the k-th output of its run, or the zero, for each k
    kRuns,   // long runs, each summed on its own
  };

  // Up to four taps read within four vectors, where permutes are several times faster than gathers.
  static Vec sum_taps(const float* buffer, const int32_t* table, int64_t taps, int32_t zero) {
    Vec total{};
    if (kIsa == Isa::kBaseline || taps > 4) {
      for (int64_t tap = 1; tap <= taps; ++tap) {
        total += gather(buffer, table + tap * kLanes);
      }
      return total;
    }
    const float* window = buffer + table[0];
    for (int64_t tap = 1; tap <= taps; ++tap) {
      const Ints offsets = load_ints(table + tap * kLanes);
      const Ints lanes = offsets - table[0];
      Vec picked = permute(load(window), load(window + kLanes), lanes);
      if (taps > 2) {
        const Vec far = permute(load(window + 2 * kLanes), load(window + 3 * kLanes), lanes);
        picked = lanes < int32_t{2 * kLanes} ? picked : far;
      }
      total += offsets == zero ? Vec{} : picked;
    }
    return total;
  }

  Method choose() const {
    if (runs_.longest() == 2 && width_.output == 2 * width_.input) {
      return Method::kPairs;
    }
    return runs_.longest() <= 12 ? Method::kTaps : Method::kRuns;
  }

  // [vector, 1 + taps, lane]: where each lane's run starts, then what each tap reads.
  void fill_offsets() {
    auto* offsets = static_cast<int32_t*>(offsets_.row(0));
    const int64_t n = rows_ * width_.input;
    const int64_t zero = buffer_length() - 1;
    for (int64_t i = 0, column = 0, start = 0; i < divide_up(n, kLanes) * kLanes; ++i) {
      const int64_t length = i < n ? runs_[column + 1] - runs_[column] : 0;
      int32_t* lane = offsets + i / kLanes * kLanes * (taps_ + 1) + i % kLanes;
      lane[0] = static_cast<int32_t>(start);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        lane[(tap + 1) * kLanes] = static_cast<int32_t>(tap < length ? start + tap : zero);
      }
      start += length;
      column = column + 1 == width_.input ? 0 : column + 1;
    }
  }

  UpsampleAxis width_;
  Runs runs_;
  int64_t rows_;
  Method method_;
  int64_t taps_;
  Scratch offsets_;
};

// Sums `rows` rows of `width` elements into `total`, or onto it. `total` is written in whole vectors, and rows are
// read in whole vectors too while that stays before `limit`.
template <bool kOnto, class T>
NPU_INLINE void sum_rows(const T* from, int64_t rows, int64_t width, const T* limit, float* total) {
  const auto sweep = [&](const auto& rows_at) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store(total + i, kOnto ? load(total + i) + rows_at(i) : rows_at(i));
    }
  };
  if (limit - from < rows * width + kLanes) {
    sweep([=](int64_t i) {
      Vec column{};
      for (int64_t row = 0; row < rows; ++row) {
        column += load(from + row * width + i, smaller(width - i, kLanes));
      }
      return column;
    });
  } else if (rows <= 2) {
    // Masks rather than branches: at fractional ratios the count changes from one input row to the next.
    const T* second = rows == 2 ? from + width : from;
    const Bits first_mask = Bits{} - (rows >= 1 ? 1U : 0U);
    const Bits second_mask = Bits{} - (rows == 2 ? 1U : 0U);
    const int64_t step = rows >= 1 ? 1 : 0;
    sweep([=](int64_t i) {
      // Two short rows read side by side defeat the hardware's prefetcher.
      prefetch_ahead(from + i);
      prefetch_ahead(second + i);
      return bit_cast<Vec>(bit_cast<Bits>(load(from + i * step)) & first_mask) +
             bit_cast<Vec>(bit_cast<Bits>(load(second + i * step)) & second_mask);
    });
  } else {
    sweep([=](int64_t i) {
      Vec column = load(from + i) + load(from + width + i) + load(from + 2 * width + i);
      for (int64_t row = 3; row < rows; ++row) {
        column += load(from + row * width + i);
      }
      return column;
    });
  }
}

}  // namespace

template <>
void run<kIsa>(const UpsampleBackward& task) {
  const UpsampleShape& shape = task.shape;
  const Runs depth(shape.depth);
  const Runs height(shape.height);
  const WidthSums width_sums(shape.width);
  const int64_t slice = shape.height.output * shape.width.output;
  const int64_t outputs = shape.planes * shape.depth.output * slice;
  const int64_t rows = shape.planes * shape.depth.input * shape.height.input;
  const PerThread<float> buffers(rows, width_sums.buffer_length());
  with_element_type(shape.dtype, [&]<class T>(T) {
    const T* grad = static_cast<const T*>(task.grad_output);
    parallel_for(rows, outputs / rows + shape.width.input, [&](int64_t begin, int64_t end) {
      float* buffer = buffers.mine();
      std::memset(buffer, 0, width_sums.buffer_length() * sizeof(float));
      // Locals, because the compiler must assume that the vector stores change anything behind a reference.
      const int64_t length = shape.width.output;
      const int64_t heights = shape.height.input;
      const int32_t* first_row = height.data();
      const T* limit = grad + outputs;
      int64_t h = begin % heights;
      int64_t level = begin / heights;  // plane and depth together
      for (int64_t row = begin; row < end; row += width_sums.rows()) {
        const int64_t group = smaller(width_sums.rows(), end - row);
        for (int64_t r = 0; r < group; h = h == heights ? 0 : h, level += h == 0 ? 1 : 0) {
          const int64_t d = level % shape.depth.input;
          const int64_t slices = depth[d + 1] - depth[d];
          const T* source =
              grad + (level / shape.depth.input * shape.depth.output + (slices > 0 ? depth[d] : 0)) * slice;
          for (; r < group && h < heights; ++r, ++h) {
            const T* first = source + first_row[h] * length;
            const int64_t count = slices > 0 ? first_row[h + 1] - first_row[h] : 0;
            sum_rows<false>(first, count, length, limit, buffer + r * length);
            for (int64_t s = 1; s < slices; ++s) {
              sum_rows<true>(first + s * slice, count, length, limit, buffer + r * length);
            }
          }
        }
        width_sums(buffer, group, static_cast<T*>(task.grad_input) + row * shape.width.input);
      }
    });
  });
}

}  // namespace torch_npu::kernels
