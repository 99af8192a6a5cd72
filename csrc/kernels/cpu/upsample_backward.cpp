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
  static constexpr int64_t kGroupElements = 2048;  // a quarter of an L1 cache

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
  void operator()(const float* buffer, int64_t rows, Output<T> result) const {
    const int64_t n = rows * width_.input;
    if (method_ == Method::kPairs) {
      fill(n, result, [=](int64_t i, int64_t /*count*/) {
        const Vec low = load(buffer + 2 * i);
        const Vec high = load(buffer + 2 * i + kLanes);
        return shuffle<Unzip<0>>(low, high) + shuffle<Unzip<1>>(low, high);
      });
    } else if (method_ == Method::kTaps) {
      const auto* table = static_cast<const int32_t*>(offsets_.row(0));
      const auto zero = static_cast<int32_t>(buffer_length() - 1);
      for_each_vector(n, [=, taps = taps_](int64_t i, int64_t count) {
        store(result.data + i, sum_taps(buffer, table + i * (taps + 1), taps, zero), count);
      });
    } else {
      for (int64_t row = 0; row < rows; ++row, buffer += width_.output) {
        for_each_vector(width_.input, [&](int64_t i, int64_t count) {
          float totals[kLanes] = {};
          for (int64_t k = 0; k < count; ++k) {
            const int64_t first = runs_[i + k];
            totals[k] = static_cast<float>(sum(runs_[i + k + 1] - first, [](Vec v) { return v; }, buffer + first));
          }
          store(result.data + row * width_.input + i, load(totals), count);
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

// The output gradient of one input slice: `slices` blocks of rows, `stride` apart. Sums are written in whole
// vectors, and rows are read in whole vectors too while that stays before `limit`.
template <class T>
struct Slab {
  const T* data;
  int64_t slices;
  int64_t stride;
  int64_t width;
  const T* limit;

  // Writes the sums of the input rows [begin, end) to consecutive rows of `totals`.
  void sum_heights(const Runs& height, int64_t begin, int64_t end, float* totals) const {
    const bool has_room = limit - data >= (slices - 1) * stride + (height[end] + 1) * width + kLanes;
    if (has_room && slices == 1 && height.longest() <= 2) {
      return sum_pairs(*this, height.data(), begin, end, totals);
    }
    for (int64_t h = begin; h < end; ++h, totals += width) {
      const int64_t first = height[h] * width;
      const int64_t rows = height[h + 1] - height[h];
      has_room ? sum_rows<true>(*this, first, rows, totals) : sum_rows<false>(*this, first, rows, totals);
    }
  }

  // These take the slab by value: the compiler must assume that vector stores change anything behind a pointer.
  template <bool kWhole>
  static void sum_rows(const Slab slab, int64_t first, int64_t rows, float* total) {
    for (int64_t i = 0; i < slab.width; i += kLanes) {
      Vec column{};
      for (int64_t slice = 0; slice < slab.slices; ++slice) {
        for (int64_t row = 0; row < rows; ++row) {
          const T* from = slab.data + slice * slab.stride + first + row * slab.width + i;
          column += kWhole ? load(from) : load(from, smaller(slab.width - i, kLanes));
        }
      }
      store(total + i, column);
    }
  }

  // Masks rather than branches, because at fractional ratios the count changes from one input row to the next.
  static void sum_pairs(const Slab slab, const int32_t* first_row, int64_t begin, int64_t end, float* totals) {
    for (int64_t h = begin; h < end; ++h, totals += slab.width) {
      const int32_t rows = first_row[h + 1] - first_row[h];
      const T* first = slab.data + first_row[h] * slab.width;
      const T* second = first + rows / 2 * slab.width;
      const Ints count = Ints{} + rows;
      for (int64_t i = 0; i < slab.width; i += kLanes) {
        // Two short rows read side by side defeat the hardware's prefetcher.
        prefetch_ahead(first + i);
        prefetch_ahead(second + i);
        store(totals + i, (count > 0 ? load(first + i) : Vec{}) + (count > 1 ? load(second + i) : Vec{}));
      }
    }
  }
};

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
      int64_t h = begin % shape.height.input;
      int64_t d = begin / shape.height.input % shape.depth.input;
      int64_t plane = begin / shape.height.input / shape.depth.input;
      for (int64_t row = begin; row < end; row += width_sums.rows()) {
        const int64_t group = smaller(width_sums.rows(), end - row);
        for (int64_t done = 0; done < group;) {
          const Slab<T> slab{grad + (plane * shape.depth.output + depth[d]) * slice, depth[d + 1] - depth[d], slice,
                             shape.width.output, grad + outputs};
          const int64_t count = smaller(group - done, shape.height.input - h);
          slab.sum_heights(height, h, h + count, buffer + done * shape.width.output);
          done += count;
          h += count;
          if (h == shape.height.input) {
            h = 0;
            d = d + 1 == shape.depth.input ? 0 : d + 1;
            plane += d == 0 ? 1 : 0;
          }
        }
        width_sums(buffer, group, Output<T>(task.grad_input, rows * shape.width.input) + row * shape.width.input);
      }
    });
  });
}

}  // namespace torch_npu::kernels
