// The two ways in which kernels share out their work: a thread for each item, or a team of threads for each row.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels/cuda/packs.cuh"
#include "kernels/gpu.h"

namespace torch_npu::kernels::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;
constexpr int kBlock = 256;
constexpr int kLargestBlock = 1024;

template <class T>
NPU_SHARED T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
NPU_SHARED T larger(T a, T b) {
  return a > b ? a : b;
}

NPU_SHARED int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int ceil_log2(int64_t value) { return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1); }

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // or a later call would report it again
    throw std::runtime_error(std::string("CUDA error in a kernel of torch_npu: ") + cudaGetErrorString(status));
  }
}

inline cudaStream_t stream_of(const Gpu& gpu) { return static_cast<cudaStream_t>(gpu.stream()); }

template <class T>
T* workspace(Gpu& gpu, int64_t count) {
  return static_cast<T*>(gpu.workspace(count * static_cast<int64_t>(sizeof(T))));
}

inline int64_t multiprocessors() {
  int device = 0;
  int count = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// A block for each `per_block` items, up to dozens of waves of them. Beyond that, threads loop.
inline unsigned blocks_for(int64_t count, int64_t per_block) {
  return static_cast<unsigned>(smaller(divide_up(count, per_block), 256 * multiprocessors()));
}

template <class... Parameters, class... Arguments>
void launch(const Gpu& gpu, void (*kernel)(Parameters...), dim3 grid, dim3 block, const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream_of(gpu);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// For a kernel that calls for_each_item(count).
template <class Kernel, class... Arguments>
void launch_items(const Gpu& gpu, Kernel kernel, int64_t count, const Arguments&... arguments) {
  if (count > 0) {
    launch(gpu, kernel, blocks_for(count, kBlock), kBlock, count, arguments...);
  }
}

template <class Body>
NPU_DEVICE void for_each_item(int64_t count, const Body& body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t item = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; item < count; item += stride) {
    body(item);
  }
}

// Divides by multiplying, since a GPU has no instruction for it. With 2^s the least power of two that reaches d, and
// m = floor(2^64 * (2^s - d) / d) + 1, any n below 2^63 has  n / d = (floor(n * m / 2^64) + n) / 2^s.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int64_t divisor) : divisor_(larger<int64_t>(divisor, 1)), shift_(ceil_log2(divisor_)) {
    const __uint128_t excess = (uint64_t{1} << shift_) - divisor_;
    multiplier_ = static_cast<uint64_t>((excess << 64U) / divisor_) + 1;
  }

  NPU_SHARED int64_t value() const { return divisor_; }

  // Returns the remainder, and leaves the quotient in `number`.
  NPU_DEVICE int64_t take_from(int64_t& number) const {
    const auto whole = static_cast<uint64_t>(number);
    number = static_cast<int64_t>((__umul64hi(whole, multiplier_) + whole) >> shift_);
    return static_cast<int64_t>(whole) - number * divisor_;
  }

 private:
  int64_t divisor_ = 1;
  unsigned shift_ = 0;
  uint64_t multiplier_ = 1;
};

// A block of teams: x counts a team's threads, and y the teams. A team is a power of two within a warp, or else whole
// warps and the only one. It depends on the width alone, so a row's result does not depend on how many rows there are.
inline dim3 teams_of(int64_t threads, int largest = kLargestBlock) {
  if (threads <= kWarp) {
    const unsigned team = 1U << static_cast<unsigned>(ceil_log2(threads));
    return {team, kBlock / team};
  }
  return {static_cast<unsigned>(smaller<int64_t>(divide_up(threads, kWarp) * kWarp, largest))};
}

// For a kernel that calls for_each_row(rows), with about `threads` for each.
template <class Kernel, class... Arguments>
void launch_rows(const Gpu& gpu, Kernel kernel, int64_t rows, int64_t threads, const Arguments&... arguments) {
  if (rows > 0) {
    const dim3 block = teams_of(threads);
    launch(gpu, kernel, blocks_for(rows, block.y), block, arguments...);
  }
}

// Calls body(row, active). A shuffle needs its whole warp, so teams past the end go through the last row, inactive.
template <class Body>
NPU_DEVICE void for_each_row(int64_t rows, const Body& body) {
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < rows; first += int64_t{gridDim.x} * blockDim.y) {
    const int64_t row = first + threadIdx.y;
    body(smaller(row, rows - 1), row < rows);
  }
}

// Gives every thread of a team the combination of their values, in a fixed order. `combine` is commutative.
template <class T, class Combine>
NPU_DEVICE T team_reduce(T value, T identity, const Combine& combine) {
  const auto across = [&](unsigned lanes) {
#pragma unroll
    for (unsigned distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance < lanes) {
        value = combine(value, __shfl_xor_sync(kWholeWarp, value, static_cast<int>(distance)));
      }
    }
  };
  across(blockDim.x);
  if (blockDim.x > kWarp) {
    __shared__ T of_warps[kLargestBlock / kWarp];
    const unsigned lane = threadIdx.x % kWarp;
    if (lane == 0) {
      of_warps[threadIdx.x / kWarp] = value;
    }
    __syncthreads();
    value = lane < blockDim.x / kWarp ? of_warps[lane] : identity;
    __syncthreads();  // before the next reduction writes
    across(kWarp);
  }
  return value;
}

template <class T>
NPU_DEVICE T team_sum(T value) {
  return team_reduce(value, T{0}, [](T a, T b) { return a + b; });
}

// Where a thread's k-th pack of its team's row starts.
template <int kWidth>
NPU_DEVICE int64_t column_of_pack(int k) {
  const unsigned column = (k * blockDim.x + threadIdx.x) * kWidth;
  return column;
}

// A thread's share of a row, which is read from memory once and visited several times. The first kHeld packs stay in
// registers. Only a row too wide for the largest team has more, and those are read again from the cache.
template <int kWidth, int kHeld, class Read>
class HeldRow {
 public:
  // No branch lies between the loads, so that all are in flight together.
  NPU_DEVICE HeldRow(int64_t columns, const Read& read) : columns_(columns), read_(read) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const int64_t column = column_of_pack<kWidth>(k);
      held_[k] = read(column < columns ? column : 0);
    }
  }

  // Calls visit(column, read(column), k), where k is kHeld for every pack that is not held.
  template <class Visit>
  NPU_DEVICE void each(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (const int64_t column = column_of_pack<kWidth>(k); column < columns_) {
        visit(column, held_[k], k);
      }
    }
#pragma unroll 1
    for (int64_t column = column_of_pack<kWidth>(kHeld); column < columns_; column += int64_t{blockDim.x} * kWidth) {
      visit(column, read_(column), kHeld);
    }
  }

 private:
  int64_t columns_;
  Read read_;
  std::invoke_result_t<Read, int64_t> held_[kHeld];
};

// An inactive team holds no columns. read(0) must be safe even then.
template <int kWidth, int kHeld, class Read>
NPU_DEVICE HeldRow<kWidth, kHeld, Read> hold_row(int64_t columns, bool active, const Read& read) {
  return {active ? columns : 0, read};
}

}  // namespace torch_npu::kernels::cuda
