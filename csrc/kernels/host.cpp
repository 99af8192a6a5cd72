#include "kernels/host.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/safe_numerics.h>

namespace torch_npu::kernels {

constexpr int64_t kCacheLine = 64;

void parallel_ranges(int64_t count, int64_t grain, RangeFunction function, const void* context) {
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { function(context, begin, end); });
}

int64_t thread_count() { return at::get_num_threads(); }

int64_t thread_index() { return at::get_thread_num(); }

Scratch::Scratch(int64_t rows, int64_t row_bytes) : stride_((row_bytes + kCacheLine - 1) / kCacheLine * kCacheLine) {
  int64_t bytes = 0;
  TORCH_CHECK(!c10::mul_overflows(rows, stride_, &bytes), "workspace of ", rows, " x ", row_bytes, " bytes overflows");
  data_ = c10::GetCPUAllocator()->raw_allocate(bytes);
}

Scratch::~Scratch() { c10::GetCPUAllocator()->raw_deallocate(data_); }

void* Scratch::row(int64_t index) const { return static_cast<std::byte*>(data_) + index * stride_; }

}  // namespace torch_npu::kernels
