// Every channel samples the same pixels, so a thread reads each tap once for several channels. Both directions gather,
// which needs no atomics and fixes the order of additions.
#include "kernels/cuda/skeleton.cuh"
#include "kernels/roi_align.h"

namespace torch_npu::kernels::cuda {
namespace {

constexpr int kChannels = 8;

// Up to kChannels planes of one image or box. Missing ones repeat the last when they are read, which avoids branches.
template <class T>
class Planes {
 public:
  NPU_DEVICE Planes(T* data, int64_t owner, int64_t channels, int64_t group, int64_t stride)
      : first_(data + (owner * channels + group * kChannels) * stride),
        count_(static_cast<int>(smaller<int64_t>(channels - group * kChannels, kChannels))),
        stride_(stride) {}

  NPU_DEVICE Floats<kChannels> read(int64_t position) const {
    return make_pack<kChannels>([&](int c) { return widen(first_[smaller(c, count_ - 1) * stride_ + position]); });
  }

  NPU_DEVICE void write(int64_t position, Floats<kChannels> values) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c < count_) {
        first_[c * stride_ + position] = round_to<T>(values.of[c]);
      }
    }
  }

 private:
  T* first_;
  int count_;
  int64_t stride_;
};

// Items are numbered through [owners, groups of channels, y, x].
struct RoiSizes {
  RoiSizes(int64_t channels, int64_t height, int64_t width)
      : groups(divide_up(channels, kChannels)), y(height), x(width) {}
  int64_t per_owner() const { return groups.value() * y.value() * x.value(); }

  Divisor groups;
  Divisor y;
  Divisor x;
};

template <class T>
__global__ void roi_align(int64_t count, const RoiAlignByBox task, const RoiSizes sizes) {
  const RoiAxis& y = task.y;
  const RoiAxis& x = task.x;
  for_each_item(count, [&](int64_t box) {
    const int64_t j = sizes.x.take_from(box);
    const int64_t i = sizes.y.take_from(box);
    const int64_t group = sizes.groups.take_from(box);
    const Planes<const T> features(static_cast<const T*>(task.features), task.image[box], task.channels, group,
                                   y.pixels * x.pixels);
    const int64_t* rows = y.first_tap + box * y.bins + i;
    const int64_t* columns = x.first_tap + box * x.bins + j;
    Floats<kChannels> total{};
    for (int64_t r = rows[0]; r < rows[1]; ++r) {
      Floats<kChannels> across{};
#pragma unroll 1
      for (int64_t c = columns[0]; c < columns[1]; ++c) {
        across = across + features.read(y.pixel[r] * x.pixels + x.pixel[c]) * static_cast<float>(x.weight[c]);
      }
      total = total + across * static_cast<float>(y.weight[r]);
    }
    Planes<T>(static_cast<T*>(task.pooled), box, task.channels, group, y.bins * x.bins).write(i * x.bins + j, total);
  });
}

// The first of the sorted taps [begin, end) whose key is at least `key`.
NPU_DEVICE const BinTap* first_reaching(const BinTap* begin, const BinTap* end, int64_t key) {
  while (begin < end) {
    const BinTap* middle = begin + (end - begin) / 2;
    if (middle->key < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

template <class T>
__global__ void roi_align_backward(int64_t count, const RoiAlignBackwardByPixel task, const RoiSizes sizes) {
  for_each_item(count, [&](int64_t image) {
    const int64_t x = sizes.x.take_from(image);
    const int64_t y = sizes.y.take_from(image);
    const int64_t group = sizes.groups.take_from(image);
    const int64_t* rows = task.rows.first + image * task.height + y;
    Floats<kChannels> total{};
    for (int64_t r = rows[0]; r < rows[1]; ++r) {
      const BinTap row = task.rows.taps[r];
      const BinTap* begin = task.columns.taps + task.columns.first[row.key];
      const BinTap* end = task.columns.taps + task.columns.first[row.key + 1];
      if (begin == end || x < begin->key || x > end[-1].key) {
        continue;
      }
      const Planes<const T> grad(static_cast<const T*>(task.grad_pooled), row.key, task.channels, group,
                                 task.pooled_height * task.pooled_width);
      for (const BinTap* tap = first_reaching(begin, end, x); tap < end && tap->key == x; ++tap) {
        total = total + grad.read(row.bin * task.pooled_width + tap->bin) * row.weight * tap->weight;
      }
    }
    Planes<T>(static_cast<T*>(task.grad_features), image, task.channels, group, task.height * task.width)
        .write(y * task.width + x, total);
  });
}

}  // namespace

template <>
void run(const RoiAlignByBox& task, Gpu& gpu) {
  const RoiSizes sizes(task.channels, task.y.bins, task.x.bins);
  with_element_type(task.dtype,
                    [&]<class T>(T) { launch_items(gpu, roi_align<T>, task.boxes * sizes.per_owner(), task, sizes); });
}

template <>
void run(const RoiAlignBackwardByPixel& task, Gpu& gpu) {
  const RoiSizes sizes(task.channels, task.height, task.width);
  with_element_type(task.dtype, [&]<class T>(T) {
    launch_items(gpu, roi_align_backward<T>, task.images * sizes.per_owner(), task, sizes);
  });
}

}  // namespace torch_npu::kernels::cuda
