// The bytes that a strided tensor occupies.
#pragma once

#include <c10/core/TensorImpl.h>

#include <array>

namespace torch_npu::check {

// Runs of `run` bytes at begin + sum of i_k * steps[k].stride, for 0 <= i_k < steps[k].count.
struct Footprint {
  struct Step {
    int64_t stride = 0;
    int64_t count = 1;

    bool operator==(const Step&) const = default;
  };

  int64_t begin = 0;
  int64_t end = 0;
  int64_t run = 0;
  std::array<Step, 4> steps;
  bool exact = true;  // otherwise it has more steps than fit, and is known only to lie between begin and end

  static Footprint range(int64_t begin, int64_t end) { return {begin, end, end - begin, {}, true}; }

  // Of a tensor with elements, whose storage starts at the address `base`.
  static Footprint of(const c10::TensorImpl& tensor, int64_t base) {
    const auto itemsize = static_cast<int64_t>(tensor.itemsize());
    const int64_t begin = base + tensor.storage_offset() * itemsize;
    return tensor.is_non_overlapping_and_dense() ? range(begin, begin + tensor.numel() * itemsize)
                                                 : strided(tensor, begin);
  }

  bool is_range() const { return exact && run == end - begin; }
  bool operator==(const Footprint&) const = default;

  // These two may miss, but never answer yes wrongly.
  bool covers(const Footprint& other) const {
    return is_range() ? begin <= other.begin && other.end <= end : exact && *this == other;
  }
  bool overlaps(const Footprint& other) const;

 private:
  static Footprint strided(const c10::TensorImpl& tensor, int64_t begin);
};

}  // namespace torch_npu::check
