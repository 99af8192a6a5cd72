// What kernels borrow from PyTorch, behind functions that are compiled once: its threads and its memory.
#pragma once

#include <cstdint>

namespace torch_npu::kernels {

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end);

// Splits [0, count) among PyTorch's threads, in pieces of at least `grain`.
void parallel_ranges(int64_t count, int64_t grain, RangeFunction function, const void* context);

int64_t thread_count();

// Inside parallel_ranges, below both thread_count() and `count`.
int64_t thread_index();

// Uninitialised rows of workspace, each on cache lines of its own. Create it outside parallel regions.
class Scratch {
 public:
  Scratch(int64_t rows, int64_t row_bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* row(int64_t index) const;

 private:
  int64_t stride_;
  void* data_ = nullptr;
};

}  // namespace torch_npu::kernels
