// Runs a CUDA grid on one host thread: a block at a time, with a fibre for each of its threads.
#pragma once

#include <cstdint>

namespace cuda_emulation {

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}

  unsigned x;
  unsigned y;
  unsigned z;
};

extern dim3 gridDim;
extern dim3 blockDim;
extern dim3 blockIdx;
extern dim3 threadIdx;

// False for sizes that a GPU would refuse. Launches from several host threads take turns.
bool run_grid(dim3 grid, dim3 block, void (*thread)(const void* context), const void* context);

// These abort if a thread that should take part has returned or waits elsewhere, where a GPU could hang.
void wait_for_block();
uint64_t exchange_in_warp(unsigned mask, uint64_t value, int lane_mask);

void let_others_run();

}  // namespace cuda_emulation
