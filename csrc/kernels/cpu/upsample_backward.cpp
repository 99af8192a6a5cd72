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
    for (int64_t i = 0; i < axis.input; ++i) {
      first_[i + 1] = larger(first_[i + 1], first_[i]);
      longest_ = larger<int64_t>(longest_, first_[i + 1] - first_[i]);
    }
  }

  int64_t operator[](int64_t input) const { return first_[input]; }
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
        offsets_(1, taps_ * divide_up(rows_ * width.input, kLanes) * kLanes * int64_t{sizeof(int32_t)}) {
    if (method_ == Method::kTaps) {
      fill_offsets();
    }
  }

  int64_t rows() const { return rows_; }

  // The rows, room for whole vectors to run past their end, and a last element that is kept zero.
  int64_t buffer_length() const { return rows_ * width_.output + 2 * kLanes + 1; }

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
      const auto* offsets = static_cast<const int32_t*>(offsets_.row(0));
      const int64_t taps = taps_;
      for_each_vector(n, [&](int64_t i, int64_t count) {
        Vec total = gather(buffer, offsets + i * taps);
        for (int64_t tap = 1; tap < taps; ++tap) {
          total += gather(buffer, offsets + i * taps + tap * kLanes);
        }
        store(result + i, total, count);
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

  Method choose() const {
    if (runs_.longest() == 2 && width_.output == 2 * width_.input) {
      return Method::kPairs;
    }
    return runs_.longest() <= 12 ? Method::kTaps : Method::kRuns;
  }

  // [vector, tap, lane]
  void fill_offsets() {
    auto* offsets = static_cast<int32_t*>(offsets_.row(0));
    const int64_t n = rows_ * width_.input;
    const int64_t zero = buffer_length() - 1;
    for (int64_t i = 0, column = 0, start = 0; i < divide_up(n, kLanes) * kLanes; ++i) {
      const int64_t length = i < n ? runs_[column + 1] - runs_[column] : 0;
      int32_t* lane = offsets + i / kLanes * kLanes * taps_ + i % kLanes;
      for (int64_t tap = 0; tap < taps_; ++tap) {
        lane[tap * kLanes] = static_cast<int32_t>(tap < length ? start + tap : zero);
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

// Sums `slices` x `rows` rows of `width` elements into `total`, which is written in whole vectors. Rows are read in
// whole vectors too, while that stays before `limit`.
template <class T>
NPU_INLINE void sum_rows(const T* first, int64_t slices, int64_t slice_stride, int64_t rows, int64_t width,
                         const T* limit, float* total) {
  const bool whole = limit - first >= (slices - 1) * slice_stride + rows * width + kLanes;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec column{};
    for (int64_t slice = 0; slice < slices; ++slice) {
      for (int64_t row = 0; row < rows; ++row) {
        const T* from = first + slice * slice_stride + row * width + i;
        column += whole ? load(from) : load(from, smaller(width - i, kLanes));
      }
    }
    store(total + i, column);
  }
}

}  // namespace

template <>
void run<kIsa>(const UpsampleBackward& task) {
  const UpsampleShape& shape = task.shape;
  const Runs depth(shape.depth);
  const Runs height(shape.height);
  const WidthSums width_sums(shape.width);
  const int64_t width = shape.width.output;
  const int64_t slice = shape.height.output * width;
  const int64_t outputs = shape.planes * shape.depth.output * slice;
  const int64_t rows = shape.planes * shape.depth.input * shape.height.input;
  const PerThread<float> buffers(rows, width_sums.buffer_length());
  with_element_type(shape.dtype, [&]<class T>(T) {
    const T* grad = static_cast<const T*>(task.grad_output);
    parallel_for(rows, outputs / rows + shape.width.input, [&](int64_t begin, int64_t end) {
      float* buffer = buffers.mine();
      std::memset(buffer, 0, width_sums.buffer_length() * sizeof(float));
      int64_t h = begin % shape.height.input;
      int64_t d = begin / shape.height.input % shape.depth.input;
      int64_t plane = begin / shape.height.input / shape.depth.input;
      for (int64_t row = begin; row < end; row += width_sums.rows()) {
        const int64_t group = smaller(width_sums.rows(), end - row);
        for (int64_t r = 0; r < group; ++r) {
          const int64_t first = (plane * shape.depth.output + depth[d]) * slice + height[h] * width;
          sum_rows(grad + smaller(first, outputs), depth[d + 1] - depth[d], slice, height[h + 1] - height[h], width,
                   grad + outputs, buffer + r * width);
          if (++h == shape.height.input) {
            h = 0;
            d = d + 1 == shape.depth.input ? 0 : d + 1;
            plane += d == 0 ? 1 : 0;
          }
        }
        width_sums(buffer, group, static_cast<T*>(task.grad_input) + row * shape.width.input);
      }
    });
  });
}

}  // namespace torch_npu::kernels
