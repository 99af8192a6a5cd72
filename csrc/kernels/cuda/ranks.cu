// A stable counting sort in two kernels. The ids are cut into chunks, and a block counts, and then ranks, one chunk.
// Each id that a router would give has a bucket of its own.
#include "kernels/cuda/skeleton.cuh"
#include "kernels/moe.h"

namespace torch_npu::kernels::cuda {
namespace {

// A thread for each. The first takes the ids below -1, and the last all those that are left.
constexpr int kBuckets = kLargestBlock;
constexpr int kWarps = kLargestBlock / kWarp;

// Each block reads the counts of all.
constexpr int64_t kMostChunks = 32;

NPU_DEVICE int64_t id_at(const StableRanks& task, int64_t position) {
  return task.int64 ? static_cast<const int64_t*>(task.ids)[position] : static_cast<const int32_t*>(task.ids)[position];
}

NPU_DEVICE int bucket_of(int64_t id) {
  return static_cast<int>(smaller<int64_t>(larger<int64_t>(id, -2), kBuckets - 3)) + 2;
}

__global__ void __launch_bounds__(kLargestBlock) count_ids(const StableRanks task, int64_t chunk, int32_t* counts) {
  __shared__ int32_t mine[kBuckets];
  mine[threadIdx.x] = 0;
  __syncthreads();
  const int64_t end = smaller((blockIdx.x + 1) * chunk, task.count);
  for (int64_t i = blockIdx.x * chunk + threadIdx.x; i < end; i += kLargestBlock) {
    atomicAdd(&mine[bucket_of(id_at(task, i))], 1);
  }
  __syncthreads();
  counts[blockIdx.x * kBuckets + threadIdx.x] = mine[threadIdx.x];
}

// The sum of the values of the block's earlier threads.
NPU_DEVICE int32_t sum_before(int32_t value) {
  __shared__ int32_t of_warps[kWarps];
  int32_t before = 0;
#pragma unroll
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const int32_t other = __shfl_xor_sync(kWholeWarp, value, static_cast<int>(distance));
    before += (threadIdx.x & distance) != 0 ? other : 0;
    value += other;
  }
  if (threadIdx.x % kWarp == 0) {
    of_warps[threadIdx.x / kWarp] = value;
  }
  __syncthreads();
  for (unsigned warp = 0; warp < threadIdx.x / kWarp; ++warp) {
    before += of_warps[warp];
  }
  return before;
}

// For an id that shares its bucket with others.
NPU_DEVICE int32_t rank_by_comparing(const StableRanks& task, int64_t position, int64_t id) {
  int32_t rank = 0;
  for (int64_t i = 0; i < task.count; ++i) {
    const int64_t other = id_at(task, i);
    rank += other < id || (other == id && i < position) ? 1 : 0;
  }
  return rank;
}

__global__ void __launch_bounds__(kLargestBlock)
    rank_ids(const StableRanks task, int64_t chunk, const int32_t* counts) {
  __shared__ int32_t next[kBuckets];
  int32_t total = 0;
  int32_t earlier = 0;
#pragma unroll
  for (unsigned other = 0; other < kMostChunks; ++other) {
    const int32_t count = other < gridDim.x ? counts[other * kBuckets + threadIdx.x] : 0;
    total += count;
    earlier += other < blockIdx.x ? count : 0;
  }
  next[threadIdx.x] = sum_before(total) + earlier;

  const unsigned lane = threadIdx.x % kWarp;
  const int64_t end = smaller((blockIdx.x + 1) * chunk, task.count);
  for (int64_t first = blockIdx.x * chunk; first < end; first += kLargestBlock) {
    const int64_t position = first + threadIdx.x;
    const int64_t id = position < end ? id_at(task, position) : INT64_MAX;
    const int bucket = bucket_of(id);
    int32_t rank = 0;  // among the warp's ids of this bucket, at first
    int32_t alike = 1;
#pragma unroll
    for (unsigned distance = 1; distance < kWarp; ++distance) {
      const int32_t same = __shfl_xor_sync(kWholeWarp, bucket, static_cast<int>(distance)) == bucket ? 1 : 0;
      rank += (lane ^ distance) < lane ? same : 0;
      alike += same;
    }
    const bool is_last = rank == alike - 1;
    // The warps take their places in turn.
    for (unsigned warp = 0; warp < divide_up(smaller<int64_t>(end - first, kLargestBlock), kWarp); ++warp) {
      __syncthreads();
      if (warp == threadIdx.x / kWarp) {
        rank += next[bucket];
        __syncwarp();
        if (is_last) {
          next[bucket] = rank + 1;
        }
      }
    }
    if (position < end) {
      rank = bucket == 0 || bucket == kBuckets - 1 ? rank_by_comparing(task, position, id) : rank;
      task.ranks[position] = rank;
      task.wide_ranks[position] = rank;
    }
  }
}

}  // namespace

template <>
void run(const StableRanks& task, Gpu& gpu) {
  const int64_t chunk = divide_up(task.count, kMostChunks * kLargestBlock) * kLargestBlock;
  const auto chunks = static_cast<unsigned>(divide_up(task.count, chunk));
  auto* counts = workspace<int32_t>(gpu, int64_t{chunks} * kBuckets);
  launch(gpu, count_ids, chunks, kLargestBlock, task, chunk, counts);
  launch(gpu, rank_ids, chunks, kLargestBlock, task, chunk, counts);
}

}  // namespace torch_npu::kernels::cuda
