// Each warp runs as far as it can before the next one starts, and every other block takes its threads in reverse, so a
// missing barrier shows as a wrong result.
#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <span>

namespace cuda_emulation {

dim3 gridDim;
dim3 blockDim;
dim3 blockIdx;
dim3 threadIdx;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kLargestBlock = 1024;
constexpr size_t kStackBytes = size_t{64} * 1024 + 192;  // not a power of two, or all stacks would share cache sets

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kReturned };

struct Fibre {
  jmp_buf resume;
  bool started;
  State state;
  dim3 index;
  unsigned lane_mask;
  uint64_t offered;
  uint64_t received;
};

Fibre fibres[kLargestBlock];
Fibre* current;
jmp_buf scheduler;
void (*kernel)(const void*);
const void* kernel_context;

void require(bool condition, const char* complaint) {
  if (!condition) {
    std::fprintf(stderr, "emulated CUDA, block (%u, %u, %u): %s\n", blockIdx.x, blockIdx.y, blockIdx.z, complaint);
    std::abort();
  }
}

// _setjmp and _longjmp switch stacks without the system call that swapcontext makes.
[[gnu::noinline]] void suspend(State state) {
  current->state = state;
  if (_setjmp(current->resume) == 0) {
    _longjmp(scheduler, 1);
  }
}

[[noreturn]] void serve() {
  while (true) {
    kernel(kernel_context);
    suspend(State::kReturned);
  }
}

void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = std::malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  require(context.uc_stack.ss_sp != nullptr, "no memory for a thread's stack");
  makecontext(&context, serve, 0);
  current->started = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(Fibre& fibre) {
  current = &fibre;
  threadIdx = fibre.index;
  if (_setjmp(scheduler) == 0) {
    current->started ? _longjmp(current->resume, 1) : start();
  }
}

size_t count(std::span<const Fibre> threads, State state) { return std::ranges::count(threads, state, &Fibre::state); }

// Until each lane has returned or reached a barrier.
void run_warp(std::span<Fibre> lanes, bool reversed) {
  while (true) {
    while (count(lanes, State::kReady) > 0) {
      for (size_t i = 0; i < lanes.size(); ++i) {
        if (Fibre& lane = lanes[reversed ? lanes.size() - 1 - i : i]; lane.state == State::kReady) {
          resume(lane);
        }
      }
    }
    const size_t shuffling = count(lanes, State::kAtShuffle);
    if (shuffling == 0) {
      return;
    }
    require(shuffling == kWarp, "only part of a warp reached a shuffle");
    for (unsigned i = 0; i < kWarp; ++i) {
      lanes[i].received = lanes[(i ^ lanes[i].lane_mask) % kWarp].offered;
      lanes[i].state = State::kReady;
    }
  }
}

void run_block(std::span<Fibre> threads, bool reversed) {
  const size_t warps = (threads.size() + kWarp - 1) / kWarp;
  for (size_t waiting = threads.size(); waiting > 0; waiting = count(threads, State::kAtBarrier)) {
    require(waiting == threads.size(), "only part of a block reached __syncthreads");
    for (Fibre& thread : threads) {
      thread.state = State::kReady;
    }
    for (size_t i = 0; i < warps; ++i) {
      const size_t first = (reversed ? warps - 1 - i : i) * kWarp;
      run_warp(threads.subspan(first, std::min<size_t>(kWarp, threads.size() - first)), reversed);
    }
  }
}

}  // namespace

bool run_grid(dim3 grid, dim3 block, void (*thread)(const void* context), const void* context) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  if (threads == 0 || threads > kLargestBlock || block.z > 64 || blocks == 0 || grid.x > INT32_MAX ||
      std::max(grid.y, grid.z) > 65535) {
    return false;
  }
  static std::mutex turn;
  const std::scoped_lock lock(turn);
  kernel = thread;
  kernel_context = context;
  gridDim = grid;
  blockDim = block;
  const auto position = [](uint64_t number, dim3 sizes) {
    return dim3(number % sizes.x, number / sizes.x % sizes.y, number / sizes.x / sizes.y);
  };
  for (uint64_t i = 0; i < threads; ++i) {
    fibres[i].index = position(i, block);
  }
  // Downwards, so that nothing can rely on earlier blocks having run.
  for (uint64_t number = blocks; number-- > 0;) {
    blockIdx = position(number, grid);
    run_block({fibres, threads}, number % 2 == 1);
  }
  return true;
}

void wait_for_block() { suspend(State::kAtBarrier); }

uint64_t exchange_in_warp(unsigned mask, uint64_t value, int lane_mask) {
  require(mask == UINT32_MAX, "only shuffles of a whole warp are emulated");
  current->offered = value;
  current->lane_mask = lane_mask;
  suspend(State::kAtShuffle);
  return current->received;
}

void let_others_run() { suspend(State::kReady); }

}  // namespace cuda_emulation
